"""What `python -m tf_fused_bn` runs."""
