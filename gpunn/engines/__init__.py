"""The ways of replaying the recorded step. None restates backprop or decides anything about training."""
