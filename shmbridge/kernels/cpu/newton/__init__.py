"""These kernels sum the derivatives of any loss by factor row, and find Newton's step for each row."""
