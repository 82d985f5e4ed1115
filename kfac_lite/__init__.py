"""K-FAC for JAX and Flax as a drop-in Optax transformation."""
