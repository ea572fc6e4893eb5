"""Post-training quantisation to 16, 8 or 4 bits. matrix.py quantises one weight, and model.py all layers."""
