"""A model's data, in the forms and with the faults that they really have."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import CircularReparam
from scipy import special, stats

import jaxsample as js
from jaxsample._core.tracing.functions import trace_function
from jaxsample.targets._indices import stray_indices
from tests.helpers import KEY, assert_mean

X = np.linspace(-1, 1, 50)
Y = 2 * X + 0.1 * np.cos(40 * X)


def grouped(group, y):
    effect = numpyro.sample("effect", dist.Normal(0, 10).expand([3]))
    numpyro.sample("y", dist.Normal(effect[group]), obs=y)


def line(x, y):
    slope = numpyro.sample("slope", dist.Normal(0, 10))
    with numpyro.plate("row", len(x)):
        numpyro.sample("y", dist.Normal(slope * x), obs=y)


def walk(y, reverse=False):
    def step(previous, y):
        state = numpyro.sample("state", dist.Normal(previous))
        numpyro.sample("y", dist.Normal(state), obs=y)
        return state, None

    scan(step, 0.0, y, reverse=reverse)


def at_slope(target, slope=1.5):
    return float(target({"slope": jnp.array(slope)}))


class TestIndices:
    FROM_ONE = np.array([1, 2, 3, 3])

    @pytest.mark.parametrize("kernel", [js.mcmc.HMC(), js.mcmc.RandomWalk()], ids=["HMC", "walk"])
    def test_labels_from_one_are_refused(self, kernel):
        target = js.from_numpyro(grouped, self.FROM_ONE, np.zeros(4))
        with pytest.raises(js.SamplingError, match=r"Index 3 is out of range .* length 3"):
            js.mcmc.sample(KEY, target, kernel=kernel)

    def test_in_a_deterministic_site(self):
        def model():
            effect = numpyro.sample("effect", dist.Normal().expand([3]))
            numpyro.deterministic("predicted", effect[self.FROM_ONE])

        with pytest.raises(js.SamplingError, match="Index 3 is out of range"):
            js.mcmc.sample(KEY, js.from_numpyro(model), kernel=js.mcmc.RandomWalk())

    @staticmethod
    def messages(function):
        x = jnp.arange(3.0)
        traced = trace_function("f", lambda x: jnp.sum(function(x)), x)
        problems = jax.jit(lambda x: stray_indices(traced, x))(x)
        return [text for each in problems for text in each.describe()]

    @pytest.mark.parametrize(
        ("function", "index", "length"),
        [
            (lambda x, i: x[3], 3, 3),
            (lambda x, i: jax.vmap(lambda k: x[k])(i), 3, 3),
            (lambda x, i: jax.checkpoint(lambda x: x[i])(x), 3, 3),
            (lambda x, i: x * jnp.array([5, 6, 7])[i].sum(), 3, 3),
            (lambda x, i: x[-2 * i], -4, 3),
            (lambda x, i: jnp.take(x, i), 3, 3),
            (lambda x, i: jnp.outer(x, x[:2])[i - 1, i - 1], 2, 2),
            (lambda x, i: x[jnp.array([0, 2, 1])[i]], 3, 3),
            (lambda x, i: jax.ops.segment_sum(x[0] * i, i, 3), 3, 3),
            (lambda x, i: jax.lax.scan(lambda c, k: (c + x[k], c), 0.0, i)[0], 3, 3),
            (lambda x, i: jax.lax.fori_loop(0, 5, lambda k, c: c + x[k], 0.0), 3, 3),
        ],
    )
    def test_each_way_to_index(self, function, index, length):
        (message,) = self.messages(lambda x: function(x, self.FROM_ONE))
        assert f"Index {index} is out of range for an axis of length {length}." in message

    @pytest.mark.parametrize(
        "function",
        [
            lambda x, i: x[i - 1] + x[-i],
            lambda x, i: jnp.where(i < 3, x[i], 0),
            lambda x, i: (i < 3) * jnp.exp(x[i]),
            lambda x, i: x.at[i].get(mode="clip"),
            lambda x, i: x.at[i].get(mode="fill", fill_value=0),
            lambda x, i: jax.ops.segment_sum(x[0] * i, np.array([0, 1, 3, -1]), 3),
            lambda x, i: x[(x[2] + 5).astype(int)],
            lambda x, i: jnp.interp(i * 1.0, jnp.arange(3.0), x) + jnp.median(x),
        ],
    )
    def test_what_is_meant_passes(self, function):
        assert not self.messages(lambda x: function(x, self.FROM_ONE))


class TestShapes:
    @pytest.mark.parametrize(("x", "y"), [(X, Y[:, None]), (X[:, None], Y), (X, Y[:1])])
    def test_observations_that_would_count_again_are_refused(self, x, y):
        with pytest.raises(ValueError, match=rf"'y'.*shape \({len(y)},.*shape \(50,.*50 times"):
            js.from_numpyro(line, x, y)

    def test_inside_a_scan_too(self):
        def model():
            def step(level, y):
                return level, numpyro.sample("y", dist.Normal(level * np.ones(3)), obs=y)

            scan(step, numpyro.sample("level", dist.Normal()), np.zeros((5, 3, 1)))

        with pytest.raises(ValueError, match=r"\(3, 1\).*\(3,\)"):
            js.from_numpyro(model)

    def test_a_vector_in_a_plate_of_its_own_length(self):
        def model():
            with numpyro.plate("row", 50):
                mean = numpyro.sample("mean", dist.Normal())[0]
                numpyro.sample("y", dist.Normal(mean * X).to_event(1), obs=Y)

        with pytest.raises(ValueError, match="50 times"):
            js.from_numpyro(model)

    def test_one_number_may_stand_for_all(self):
        expected = at_slope(js.from_numpyro(line, X, 0 * Y))
        assert at_slope(js.from_numpyro(line, X, 0.0)) == pytest.approx(expected)

    def test_a_subsample_inside_a_scan_is_refused(self):
        def model():
            def step(level, y):
                with numpyro.plate("row", 10, subsample_size=3) as rows:
                    numpyro.sample("y", dist.Normal(level), obs=y[rows])
                return level, None

            scan(step, numpyro.sample("level", dist.Normal()), np.zeros((5, 10)))

        with pytest.raises(ValueError, match=r"'row'.*Remove subsample_size"):
            js.from_numpyro(model)


class TestForms:
    FRAME = pd.DataFrame({"x": X, "y": Y, "kind": ["a", "b"] * 25}, index=np.arange(50)[::-1])

    @pytest.mark.parametrize(
        ("model", "arguments"),
        [
            (line, (X, FRAME["y"])),
            (line, (FRAME["x"], FRAME["y"])),
            (lambda x, y: line(x, y.values), (FRAME["x"], FRAME["y"])),
            (lambda frame: line(frame["x"], frame.y), (FRAME,)),
            (lambda frame: line(jnp.dot(frame, np.array([1, 0])), Y), (FRAME[["x", "y"]],)),
            (lambda x, y: line(x[jnp.arange(50)], y), (X, FRAME["y"])),
        ],
    )
    def test_pandas_and_numpy(self, model, arguments):
        expected = stats.norm(0, 10).logpdf(1.5) + stats.norm(1.5 * X).logpdf(Y).sum()
        assert at_slope(js.from_numpyro(model, *arguments)) == pytest.approx(expected)

    @pytest.mark.parametrize(
        "prepare",
        [
            lambda frame: frame.x / frame.x.std(),
            lambda frame: (frame[["x", "y"]] - frame[["x", "y"]].mean()).cumsum(),
            lambda frame: frame.groupby("kind").x.transform("mean"),
            lambda frame: frame[frame.kind == "a"].x - frame.x[0],
        ],
    )
    def test_pandas_keeps_its_meaning(self, prepare):
        def model(frame):
            slope = numpyro.sample("slope", dist.Normal())
            numpyro.deterministic("scaled", slope * prepare(frame))

        scaled = js.from_numpyro(model, self.FRAME).constrain({"slope": jnp.ones(())})["scaled"]
        np.testing.assert_allclose(scaled, prepare(self.FRAME), atol=1e-5)

    def test_a_column_indexes_and_is_a_parameter(self):
        def model(group, scale):
            effect = numpyro.sample("effect", dist.Normal().expand([2]))
            numpyro.sample("y", dist.Normal(effect[group - 1], scale), obs=np.zeros(3))

        def of_frame(frame):
            assert frame.group.nunique() == 2
            assert frame.group[7] == 1
            model(frame["group"], frame.scale * (frame.group + 1).std())

        frame = pd.DataFrame({"group": [1, 2, 2], "scale": [1.0, 2, 3]}, index=[7, 1, 0])
        scale, position = frame.scale * frame.group.std(), {"effect": jnp.arange(2.0)}
        expected = js.from_numpyro(model, frame.group.to_numpy(), scale.to_numpy())(position)
        for target in (
            js.from_numpyro(model, frame.group, scale),
            js.from_numpyro(of_frame, frame),
        ):
            np.testing.assert_allclose(target(position), expected, rtol=1e-6)

    def test_numpy_observations_above_a_bound_that_moves(self):
        def model(y):
            numpyro.sample("y", dist.Pareto(numpyro.sample("least", dist.Uniform()), 2), obs=y)

        y, position = np.array([0.9, 2.0]), {"least": jnp.array(0.0)}
        expected = stats.pareto(2, scale=0.5).logpdf(y).sum() + np.log(0.25)
        assert js.from_numpyro(model, y)(position) == pytest.approx(expected)

    def test_a_dict_keeps_its_order(self):
        def model(columns):
            line(*columns.values())

        columns = {"weight": X, "age": Y}
        expected = at_slope(js.from_numpyro(line, X, Y))
        call = jax.device_get(js.from_numpyro(model, columns).source).call
        assert at_slope(js.from_numpyro(call)) == pytest.approx(expected)

    def test_a_position_keeps_its_order(self):
        def log_density(position):
            return -jnp.sum((jnp.stack(list(position.values())) - np.array([5, -5])) ** 2)

        draws = js.mcmc.sample(
            KEY, log_density, {"weight": 0.0, "age": 0.0}, keep=lambda x: next(iter(x.values()))
        ).draws
        assert_mean(draws, 5)

    def test_a_message_blames_the_code_that_is_the_cause(self):
        with pytest.raises(TypeError, match="Inside pandas, NumPy or pandas data"):
            js.mcmc.sample(KEY, lambda x: pd.Series([1.0, 2.0]).dot(jnp.stack([x, x])), 0.5)
        with pytest.raises(TypeError, match=r"Write it with jax\.numpy"):
            js.mcmc.sample(KEY, lambda x: -np.exp(x), 0.5)


@pytest.mark.slow(optimised=False)
@pytest.mark.parametrize("reparam", [{}, {"angle": CircularReparam()}], ids=["plain", "reparam"])
def test_an_angle_is_sampled_on_the_circle(reparam):
    @numpyro.handlers.reparam(config=reparam)
    def model():
        numpyro.sample("angle", dist.VonMises(3.0, 20.0))

    result = js.mcmc.sample(KEY, js.from_numpyro(model))
    angle = result.draws["angle"]
    assert (abs(angle) <= np.float32(np.pi)).all()
    assert_mean(np.sin(angle - 3), 0)
    assert_mean(np.cos(angle - 3), special.i1e(20) / special.i0e(20))
    summary = result.summary()
    np.testing.assert_allclose([summary.mean[0], summary.sd[0]], [3, 0.227], atol=0.01)


@pytest.mark.slow(optimised=False)
def test_the_moments_of_an_angle_that_passes_over_pi_are_doubtful():
    with pytest.warns(js.SamplingWarning, match="passes over pi"):
        js.mcmc.sample(KEY, dist.VonMises(3.0, 20.0), store="moments")


@pytest.mark.slow(optimised=False)
@pytest.mark.parametrize(("method", "reverse"), [("temper", True), ("parallel", False)])
def test_the_evidence_of_a_model_with_latent_sites_in_a_scan(method, reverse):
    y = np.array([0.3, -0.4, 1.5, 2.0])
    steps = np.arange(1, 5)
    covariance = np.minimum.outer(steps, steps) + np.eye(4)
    exact = stats.multivariate_normal(cov=covariance).logpdf(y[::-1] if reverse else y)
    target = js.from_numpyro(walk, y, reverse)
    if method == "temper":
        result = js.smc.temper(KEY, target)
    else:
        result = js.mcmc.sample(KEY, target, kernel=js.mcmc.ParallelTempering())
    assert abs(result.log_evidence - exact) < 4 * result.log_evidence_stderr < 0.2


@pytest.mark.filterwarnings("ignore:scan")
def test_a_scan_in_reverse_pairs_each_state_with_its_own_observation():
    y = np.array([0.3, -0.4, 1.5, 2.0])
    target = js.from_numpyro(walk, y, True)
    # A position's rows are in the order of the steps.
    draw = target.constrain({"state": jnp.asarray(y[::-1])})
    np.testing.assert_allclose(target.source.log_likelihood(draw)["y"], stats.norm.logpdf(0), 1e-6)


def test_models_are_traced_from_several_threads():
    def trace(shift):
        return at_slope(js.from_numpyro(line, X, Y + shift))

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(trace, range(40)))
    exact = [stats.norm(1.5 * X).logpdf(Y + shift).sum() for shift in range(40)]
    np.testing.assert_allclose(found, np.add(exact, stats.norm(0, 10).logpdf(1.5)), rtol=1e-5)
    assert not numpyro.primitives._PYRO_STACK
