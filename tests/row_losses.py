"""Losses on a whole row, each with data for it and with its value written again from SciPy."""

import numpy as np
from scipy import special, stats

import gpunn


@gpunn.RowLoss(outputs=2, targets=1)
def normal(u, t):
    mean, log_sd = u
    z = (t[0] - mean) * np.exp(-log_sd)
    return z**2 / 2 + log_sd, [-z * np.exp(-log_sd), 1 - z**2]


def mixture_mean(u):
    share = special.expit(u[0])
    return share * u[1] + (1 - share) * u[2]


@gpunn.RowLoss(outputs=5, targets=1, prediction=mixture_mean)
def mixture(u, t):
    odds, means, log_sds = u[0], u[1:3], u[3:]
    z = [(t[0] - mean) * np.exp(-log_sd) for mean, log_sd in zip(means, log_sds)]
    logs = [special.log_expit(sign * odds) - z[k] ** 2 / 2 - log_sds[k] for k, sign in enumerate((1, -1))]
    shares = special.expit(logs[0] - logs[1]), special.expit(logs[1] - logs[0])
    by_means = [-shares[k] * z[k] * np.exp(-log_sds[k]) for k in range(2)]
    by_log_sds = [shares[k] * (1 - z[k] ** 2) for k in range(2)]
    return -np.logaddexp(*logs), [special.expit(odds) - shares[0], *by_means, *by_log_sds]


@gpunn.RowLoss(outputs=2, targets=2, prediction=lambda u: np.exp(u[0]))
def weibull(u, t):
    (log_scale, log_shape), (time, ended) = u, t
    z = np.exp(log_shape) * (np.log(time) - log_scale)
    loss = np.exp(z) - ended * (log_shape + z - np.log(time))
    return loss, [np.exp(log_shape) * (ended - np.exp(z)), z * np.exp(z) - ended * (1 + z)]


@gpunn.RowLoss(outputs=3, targets=4)
def reinforce(u, t):
    """Its derivative is right only for a one-hot action."""
    *action, advantage = t
    total = np.logaddexp(np.logaddexp(u[0], u[1]), u[2])
    surprise = sum(a * (total - logit) for a, logit in zip(action, u))
    return advantage * surprise, [advantage * (np.exp(x - total) - a) for x, a in zip(u, action)]


def _mixture_loss(u, t):
    share, densities = special.expit(u[:, 0]), stats.norm.pdf(t, u[:, 1:3], np.exp(u[:, 3:]))
    return -np.log((share * densities[:, 0] + (1 - share) * densities[:, 1]) * np.sqrt(2 * np.pi))


def _weibull_loss(u, t):
    law = stats.weibull_min(np.exp(u[:, 1]), scale=np.exp(u[:, 0]))
    return -np.where(t[:, 1], law.logpdf(t[:, 0]), law.logsf(t[:, 0]))


ORACLES = {
    normal: lambda u, t: -stats.norm.logpdf(t[:, 0], u[:, 0], np.exp(u[:, 1])) - np.log(2 * np.pi) / 2,
    mixture: _mixture_loss,
    weibull: _weibull_loss,
    reinforce: lambda u, t: -t[:, 3] * (special.log_softmax(u, axis=1) * t[:, :3]).sum(axis=1),
}


def data_for(loss, rows):
    """Two features from -1 to 1, and targets that depend on the first."""
    rng = np.random.default_rng(0)
    X, noise = rng.uniform(-1, 1, (rows, 2)), rng.normal(size=rows)
    x = X[:, 0]
    if loss is mixture:
        return X, (x + rng.choice([-2, 2], rows) + 0.2 * noise)[:, None]
    if loss is weibull:
        life, watched = np.exp(x) * rng.weibull(2, rows), rng.uniform(0.1, 2, rows)
        return X, np.c_[np.minimum(life, watched), life < watched]
    if loss is reinforce:  # the right action is 0 or 1, by the sign of x, and every other is punished
        action = rng.integers(3, size=rows)
        return X, np.c_[np.eye(3)[action], np.where(action == (x > 0), 1.0, -1.0)]
    return X, (2 * x + 0.3 * np.exp(x) * noise)[:, None]
