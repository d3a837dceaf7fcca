"""scikit-learn's interface, as a thin layer over the one training loop."""
