"""Models leaving and entering gpunn: model files, ONNX, scikit-learn and PyTorch."""
