"""Small models from science, each as its parameters, a loss and a batch."""

import jax
import jax.numpy as jnp
import numpy as np

from kfac_lite import losses


def _draws():
    """Returns a function that draws real or complex weights, scaled by the inputs."""
    rng = np.random.default_rng(0)

    def draw(*shape, complex_=False):
        x = rng.normal(size=shape)
        x = (x + 1j * rng.normal(size=shape)) / 2**0.5 if complex_ else x
        return jnp.asarray(x / (shape[-2] if len(shape) > 1 else 100) ** 0.5)

    return draw


def fourier_operator(width=12, modes=6):
    """Learns a nonlinear smoothing of functions on a circle (arXiv 2010.08895)."""
    draw = _draws()
    layers = [
        {
            "spectral": jnp.moveaxis(draw(modes, width, width, complex_=True), 0, 2),
            "local": draw(width, width),
            "bias": draw(width),
        }
        for _ in range(2)
    ]

    def loss_fn(p, batch):
        x = batch[0] @ p["lift"]
        for layer in p["layers"]:
            low = jnp.fft.rfft(x, axis=1)[:, :modes]
            low = jnp.einsum("bmi,iom->bmo", low, layer["spectral"])
            mixed = jnp.fft.irfft(low, x.shape[1], axis=1)
            x = jax.nn.gelu(mixed + x @ layer["local"] + layer["bias"])
        return losses.squared_error(x @ p["head"], batch[1]).mean()

    def smooth(x):
        return jnp.fft.irfft(jnp.fft.rfft(x) / (1 + np.arange(17) ** 2 / 4))

    u = smooth(50 * draw(128, 32))
    batch = (
        jnp.stack([u, jnp.roll(u, 1, 1)], -1),
        smooth(u * jnp.roll(u, 3, 1))[..., None],
    )
    params = {"lift": draw(2, width), "layers": layers, "head": draw(width, 1)}
    return params, loss_fn, batch


def linear_recurrent_unit(width=8, states=16):
    """Learns a product of two delayed inputs (arXiv 2303.06349)."""
    draw = _draws()
    params = {
        "encoder": draw(2, width),
        "nu_log": draw(states) - 1.5,
        "theta_log": 8 * draw(states) - 0.5,
        "gamma_log": draw(states) - 0.5,
        "B_re": draw(width, states).T,
        "B_im": draw(width, states).T,
        "C_re": draw(states, width).T,
        "C_im": draw(states, width).T,
        "D": draw(width),
        "head": draw(width, 1),
    }

    def sequence(p, u):
        decay = jnp.exp(-jnp.exp(p["nu_log"]) + 1j * jnp.exp(p["theta_log"]))
        b = (p["B_re"] + 1j * p["B_im"]) * jnp.exp(p["gamma_log"])[:, None]
        c = p["C_re"] + 1j * p["C_im"]
        _, h = jax.lax.associative_scan(
            lambda x, y: (y[0] * x[0], y[0] * x[1] + y[1]),
            (jnp.tile(decay, (len(u), 1)), jax.vmap(lambda x: b @ x)(u)),
        )
        return jax.vmap(lambda h, x: (c @ h).real + p["D"] * x)(h, u)

    def loss_fn(p, batch):
        x = jax.vmap(sequence, (None, 0))(p, batch[0] @ p["encoder"])
        return losses.squared_error(jax.nn.gelu(x) @ p["head"], batch[1]).mean()

    u = 4 * draw(64, 16, 2)
    delayed = jnp.pad(u, [(0, 0), (2, 0), (0, 0)])
    return params, loss_fn, (u, delayed[:, :-2, :1] * delayed[:, 1:-1, 1:])


def modified_mlp(width=16):
    """Solves Poisson's equation, with jaxpi's factorised weights (arXiv 2308.08468)."""
    draw = _draws()

    def layer(inputs, outputs):
        g = jnp.exp(1 + draw(outputs))
        return {"kernel": (g, draw(inputs, outputs) / g), "bias": draw(outputs)}

    def dense(p, x):
        g, v = p["kernel"]
        return x @ (g * v) + p["bias"]

    def solution(p, x):
        u, v, h = jnp.tanh(dense(p["u"], x)), jnp.tanh(dense(p["v"], x)), x
        for hidden in p["hidden"]:
            h = jnp.tanh(dense(hidden, h))
            h = h * u + (1 - h) * v
        return dense(p["head"], h)[0] * jnp.prod(1 - x**2)

    def loss_fn(p, x):
        laplacian = jax.vmap(lambda x: jnp.trace(jax.hessian(solution, 1)(p, x)))(x)
        return losses.squared_error(laplacian, 10 * jnp.sin(np.pi * x).prod(1)).mean()

    params = {
        "u": layer(2, width),
        "v": layer(2, width),
        "hidden": [layer(2, width), layer(width, width)],
        "head": layer(width, 1),
    }
    return params, loss_fn, jnp.tanh(16 * draw(256, 2))


def autoregressive_flow(size=4, width=24):
    """Learns a curved density, with two masked networks (arXiv 1705.07057)."""
    draw = _draws()
    order, degrees = np.arange(size), np.arange(width) % (size - 1)
    masks = [
        order[:, None] <= degrees,
        degrees[:, None] <= degrees,
        degrees[:, None] < np.tile(order, 2),
    ]

    def loss_fn(networks, x):
        log_scales = 0
        for layers in networks:
            h = x
            for i, (p, mask) in enumerate(zip(layers, masks)):
                h = (jnp.tanh(h) if i else h) @ (mask * p["w"]) + p["b"]
            shift, log_scale = jnp.split(h, 2, 1)
            x = ((x - shift) * jnp.exp(-log_scale))[:, ::-1]
            log_scales += log_scale
        return losses.l2_loss(x).mean() + jnp.mean(log_scales)

    params = [
        [{"w": draw(*x.shape) / 2, "b": draw(x.shape[1])} for x in masks]
        for _ in range(2)
    ]
    z = 32 * draw(1024, size)
    return params, loss_fn, jnp.cumsum(jnp.sin(2 * jnp.roll(z, 1, 1)) + z / 3, 1)


def boltzmann_machine(spins=8, hidden=12):
    """Learns another's complex log-amplitudes (arXiv 1606.02318)."""
    draw = _draws()

    def machine():
        shapes = {"w": (spins, hidden), "hidden": (hidden,), "visible": (spins,)}
        return {k: draw(*shape, complex_=True) / 3 for k, shape in shapes.items()}

    def log_amplitude(p, s):
        return jnp.log(jnp.cosh(s @ p["w"] + p["hidden"])).sum(1) + s @ p["visible"]

    def loss_fn(p, batch):
        return losses.squared_error(log_amplitude(p, batch[0]), batch[1]).mean()

    s = jnp.sign(draw(256, spins))
    return machine(), loss_fn, (s, log_amplitude(machine(), s))


MODELS = [
    fourier_operator,
    linear_recurrent_unit,
    modified_mlp,
    autoregressive_flow,
    boltzmann_machine,
]
