"""Converting a model to ONNX or OpenVINO, and checking the result against PyTorch."""
