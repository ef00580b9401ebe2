"""Generated JAX programs, for testing whatever interprets or rewrites a jaxpr.

A program is a list of steps. Each names an operation, a seed from which it takes its operands and
settings as it is traced, and the steps of its body, if it has one. So any list is a valid program.

Every operation keeps values within [-1, 1], has a modest slope, and jumps only where values do not
tie. Two ways to run a program then agree to rounding, whichever programs are drawn.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from jax import lax

SHAPES = [(2, 3), (3,), (), (3, 3), (4, 1), (2, 3, 2), (1,), (17,), (2, 9)]
THRESHOLD = 0.1234
LARGEST = 40


def examples(count):
    """Shrinking would compile for minutes, and a failure names its step without it."""
    return settings(
        max_examples=count,
        deadline=None,
        derandomize=True,
        database=None,
        phases=[Phase.explicit, Phase.generate],
        suppress_health_check=[HealthCheck.too_slow],
    )


def uniform(rng, shape):
    return np.asarray(rng.uniform(-1, 1, shape), np.float32)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def some_axes(rng, a):
    return tuple(axis for axis in range(a.ndim) if rng.random() < 0.6)


def with_axis(rng, a):
    a = jnp.atleast_1d(a)
    return a, int(rng.integers(a.ndim))


def partner(rng, a, b):
    """The values of `b`, or a constant, in a shape that broadcasts against `a`."""
    shape = tuple(pick(rng, n, n, 1) for n in a.shape[rng.integers(a.ndim + 1) :])
    return uniform(rng, shape) if rng.random() < 0.2 else jnp.resize(b, shape)


def arithmetic(rng, a, b):
    combine = pick(
        rng,
        lambda a, b: (a + b) / 2,
        lambda a, b: (a - b) / 2,
        lambda a, b: a * b,
        lambda a, b: a / (2 + b),
        lambda a, b: (2 + a) ** b / 3,
        lambda a, b: jnp.arctan2(a, 2 + b),
    )
    return combine(*pick(rng, lambda *x: x, lambda *x: x[::-1])(a, partner(rng, a, b)))


def choose(rng, a, b):
    b = partner(rng, a, b)
    return pick(
        rng,
        lambda: jnp.maximum(a, 0.9 * b - THRESHOLD),
        lambda: jnp.minimum(0.9 * b + THRESHOLD, a),
        lambda: jnp.where((b > THRESHOLD) | (a <= -THRESHOLD), a, -b),
        lambda: lax.select(jnp.ravel(b)[0] < THRESHOLD, a, -a),
        # JAX cannot differentiate a scalar bound of an array.
        lambda: lax.clamp(lax.stop_gradient(jnp.ravel(b)[0]) / 8 - THRESHOLD, a, np.float32(0.6)),
    )()


def mask(rng, a, b):
    return a * rng.integers(2, size=a.shape).astype(np.float32)


def sines(rng, a, b):
    return pick(rng, jnp.sin, jnp.cos)(2 * a + rng.uniform(-4, 4))


def erf_inv(rng, a, b):
    return lax.erf_inv(0.8 * a)


def logaddexp(rng, a, b):
    return pick(
        rng,
        lambda: jnp.logaddexp(a, partner(rng, a, b)) / 2,
        lambda: jnp.logaddexp(partner(rng, a, b), a) / 2,
        lambda: jax.nn.softplus(3 * a) / 4,
        lambda: jax.nn.log_sigmoid(3 * a) / 4,
    )()


def convert(rng, a, b):
    dtype = pick(rng, jnp.bfloat16, np.float16, np.int32, np.uint8)
    # Small whole numbers, which each of the types holds exactly.
    counts = (a > THRESHOLD).astype(dtype) * 2 + 1
    return a * counts.max(some_axes(rng, a), keepdims=True).astype(a.dtype) / 3


def broadcast(rng, a, b):
    axis = int(rng.integers(a.ndim + 1))
    a = jnp.expand_dims(a, axis)
    return jnp.broadcast_to(a, [pick(rng, 1, 2, 3) if n == 1 else n for n in a.shape])


def reshape(rng, a, b):
    order = tuple(rng.permutation(a.ndim).tolist())
    shape = pick(rng, (a.size,), (1, a.size), a.shape[::-1], jnp.squeeze(a).shape)
    return pick(
        rng,
        lambda: a.reshape(shape),
        lambda: lax.reshape(a, shape, order),
        lambda: a.transpose(order),
        lambda: jnp.flip(a, some_axes(rng, a)).squeeze(),
    )()


def reduce(rng, a, b):
    function = pick(rng, jnp.mean, jnp.mean, jnp.max, jnp.min, jnp.prod)
    if function in (jnp.max, jnp.min):
        # JAX's own slope looks for equal values, and unoptimised code may round them apart.
        a = lax.stop_gradient(a)
    return function(a, some_axes(rng, a), keepdims=pick(rng, False, True))


def accumulate(rng, a, b):
    a, axis = with_axis(rng, a)
    return pick(rng, jax.nn.softmax, lambda a, axis: a.cumsum(axis) / a.shape[axis])(a, axis)


def contract(rng, a, b):
    a, axis = with_axis(rng, a)
    b = jnp.resize(b, (a.shape[axis], *pick(rng, (), (), (2,))))
    return jnp.tensordot(a, b, (axis, 0)) / len(b)


def cut(rng, a, b):
    a, axis = with_axis(rng, a)
    start = int(rng.integers(a.shape[axis]))
    part = lax.slice_in_dim(a, start, None, pick(rng, 1, 1, 2), axis)
    return part + lax.slice_in_dim(a, start, start, axis=axis).sum()


def roll(rng, a, b):
    a, axis = with_axis(rng, a)
    axes = sorted({axis, *some_axes(rng, a)})
    return jnp.roll(a, rng.integers(-3, 4, len(axes)).tolist(), axes)


def rejoin(rng, a, b):
    """Slices joined as in a roll, but they may overlap, skip, or come from two arrays."""
    a, axis = with_axis(rng, a)
    length, parts = a.shape[axis], []
    ends = np.sort(rng.integers(length + 1, size=pick(rng, 1, 2)))
    for size in np.diff([0, *ends, length]).tolist():
        stride = pick(rng, 1, 2) if 2 * size <= length + 1 else 1
        span = max(0, stride * (size - 1) + 1)
        start = int(rng.integers(length - span + 1))
        whole = -a if rng.random() < 0.15 else a
        parts.append(lax.slice_in_dim(whole, start, start + span, stride, axis))
    return lax.concatenate(parts + pick(rng, [], [], [], parts[:1]), axis)


def join(rng, a, b):
    a, axis = with_axis(rng, a)
    b = jnp.resize(b, a.shape)
    return pick(
        rng,
        lambda: jnp.concatenate([a, b], axis),
        lambda: jnp.concatenate([uniform(rng, a.shape), a], axis),
        lambda: jnp.stack([b, a], axis),
        lambda: jnp.split(jnp.concatenate([b, a], axis), [1], axis)[1],
        lambda: jnp.pad(a, [(1, 0)] * a.ndim, constant_values=b.ravel()[0]),
    )()


def index(rng, a, b):
    a, axis = with_axis(rng, a)
    length = a.shape[axis]
    fixed = rng.integers(-length, length, 3)
    computed = (jnp.resize(b, 3) > THRESHOLD).cumsum() % length
    places = pick(rng, fixed, computed)
    at = (*[slice(None)] * axis, pick(rng, places, places[1]))
    return pick(
        rng,
        lambda: a[at],
        lambda: a[at],
        lambda: a.at[at].add(b.ravel()[0]) / 4,
        lambda: a.at[(*at[:-1], places[0])].set(b.ravel()[0]),
    )()


def noise(rng, a, b):
    key = jax.random.fold_in(jax.random.key(0), (b > THRESHOLD).sum())
    keys = jnp.roll(jax.random.split(key, (2, 2)), 1, 0).reshape(4)
    return a * jax.random.uniform(keys[1], a.shape)


def jit(rng, a, b, body):
    return pick(rng, lambda: jax.jit(body)(a, b), lambda: jax.jit(lambda a: body(a, b))(a))()


def checkpoint(rng, a, b, body):
    return jax.checkpoint(body)(a, b)


def custom_jvp(rng, a, b, body):
    """With a rule that is not the derivative, so that it shows if the rule is lost."""
    # It reads `b`, as JAX's own `vmap` can fail on a rule that reads more than its function.
    function = jax.custom_jvp(lambda a, b: (3 * body(a, b) + b.mean()) / 4)
    function.defjvp(lambda x, slopes: (function(*x), slopes[0] * x[0] / 2 - slopes[1].mean() / 2))
    return function(a, b)


def custom_vjp(rng, a, b, body):
    function = jax.custom_vjp(body)
    function.defvjp(lambda *x: (body(*x), x), lambda x, slope: (slope * x[0], slope.mean() * x[1]))
    return function(a, b)


def scan(rng, a, b, body):
    def turn(carry, row):
        return (body(carry, b) + row) / 2, carry

    last, stacked = lax.scan(turn, a, jnp.resize(b, 2), reverse=pick(rng, False, True))
    return (last + stacked[1]) / 2


def cond(rng, a, b, body):
    return lax.cond(b.ravel()[0] > THRESHOLD, body, lambda a, b: a * b.mean(), a, b)


PLAIN = {
    function.__name__: function
    for function in (
        *(arithmetic, choose, mask, sines, erf_inv, logaddexp, convert, broadcast, reshape),
        *(reduce, accumulate, contract, cut, roll, rejoin, join, index, noise),
    )
}
NESTING = {
    function.__name__: function
    for function in (jit, checkpoint, custom_jvp, custom_vjp, scan, cond)
}
SEEDS = st.integers(0, 2**32 - 1)


@st.composite
def programs(draw, names=(*PLAIN, *NESTING), length=8, depth=2):
    """Hypothesis draws one seed. Left to draw each step, it mostly repeats a few simple ones."""
    rng = np.random.default_rng(draw(SEEDS))

    def steps(length, depth):
        allowed = [name for name in names if depth or name in PLAIN]
        return [
            (name, int(rng.integers(10**6)), steps(2, depth - 1) if name in NESTING else [])
            for name in rng.choice(allowed, length).tolist()
        ]

    return steps(length, depth)


def arguments(seed, *batches):
    """One argument of some shape for each entry of `batches`, which gives its last axes."""
    rng = np.random.default_rng(seed)
    return [uniform(rng, (*pick(rng, *SHAPES), *batch)) for batch in batches]


def run(program, *arguments, is_chain=False):
    """The value after each step. In a chain, each step works on the one before."""
    values = list(map(jnp.asarray, arguments))
    for name, seed, inner in program:
        rng = np.random.default_rng(seed)
        a, b = values[-1] if is_chain else pick(rng, *values), pick(rng, *values)
        if name in PLAIN:
            value = PLAIN[name](rng, a, b)
        else:
            value = NESTING[name](rng, a, b, functools.partial(_body, inner))
        values.append(value if value.size <= LARGEST else value.ravel()[:LARGEST])
    return values[len(arguments) :]


def _body(program, a, b):
    return jnp.resize(run(program, b, a, is_chain=True)[-1], a.shape)


def total(values):
    """A sum in which each element has its own weight, so that a misplaced slope shows."""
    rng = np.random.default_rng(0)
    return sum((uniform(rng, value.shape) * value).sum() for value in values)


def values_and_slopes(function, *arguments):
    def summed(*arguments):
        values = function(*arguments)
        return total(values), values

    slopes, values = jax.grad(summed, range(len(arguments)), has_aux=True)(*arguments)
    return {"step": values, "slope": slopes}


def assert_same(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for (path, exact), value in zip(
        jax.tree.leaves_with_path(theirs), jax.tree.leaves(ours), strict=True
    ):
        assert np.isfinite(exact).all()
        np.testing.assert_allclose(
            value, exact, 1e-4, 2e-5, err_msg=jax.tree_util.keystr(path), strict=True
        )
