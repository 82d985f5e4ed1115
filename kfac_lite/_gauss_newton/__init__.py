"""`gauss_newton`: the exact Gauss-Newton step, and SPRING."""
