"""K-FAC: `kfac`, `scale_by_kfac`, `adaptive_kfac` and `describe`."""
