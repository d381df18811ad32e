"""The ``torch.compile`` backend, and every use of private torch API that differs by version."""
