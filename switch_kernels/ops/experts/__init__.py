"""The experts' matmuls, alone and fused with what surrounds them."""
