"""The benchmarks' method, on made-up scores and on a job that takes no time."""

import json
import math
import re
import shlex
import shutil

import commands
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from absl import flags
from toys import assert_close, normal

from benchmarks import (
    _cli,
    _leads,
    _optimizers,
    _records,
    _runner,
    _search,
    _settings,
    _tables,
    ablation,
    breakdown,
    compilation,
    deadline,
    growth,
    jobs,
    libraries,
    prepare,
    race,
    report,
    tune,
)
from benchmarks.jobs.job import Paths
from benchmarks.peers import _sharing, normuon, soap
from examples.errors import UserError

JOB = """
import jax, jax.numpy as jnp, numpy as np
from benchmarks.jobs.job import Job

def load(size, paths):
    x = np.random.default_rng(0).normal(size=(64, 3)).astype("f")
    x, y = x @ np.float32([[1, 1, 1], [0, 0.2, 0.2], [0, 0, 0.05]]), x[:, 1:]

    def loss(losses, params, batch):
        return losses.l2_loss(batch[0] @ params["w"], batch[1]).mean()

    return Job(
        metric="error | <b>",
        source=paths.text or "64 points",
        data=(x, y),
        init=lambda key: {"w": jax.random.normal(key, (3, 2))},
        sample=lambda data, key, step: data,
        loss=loss,
        score=lambda params, data: jnp.mean((x @ params["w"] - y) ** 2) + 0.01,
        steps=20,
        rate=0.1,
    )
"""


OWN_DATA = ("forces", "translation", "speech", *jobs.QUIET_CHECK)


def count(shapes):
    return sum(x.size for x in jax.tree.leaves(shapes))


def search(score, targets=(), knobs=None, **start):
    plan = _search.Search(100, {"learning_rate": 0.01, **start}, knobs or {}, targets)
    runs = []
    while trial := plan.next_trial(runs):
        assert len(runs) < 60
        value = _records.number(score(trial.steps, **trial.values))
        seconds = trial.steps * (1 + 10 / trial.values.get("period", math.inf))
        runs.append(trial._asdict() | {"score": value, "seconds": seconds})
    return runs


def bowl(best_rate, diverges_at=math.inf):
    def score(steps, learning_rate):
        if learning_rate >= diverges_at:
            return math.inf
        return 10 - math.log(steps) + 0.1 * math.log(learning_rate / best_rate) ** 2

    return score


@pytest.mark.parametrize("rate", [0.01 / 16, 0.01, 0.08])
def test_a_search_surrounds_the_best_rate(rate):
    rates = {run["values"]["learning_rate"] for run in search(bowl(rate))}
    assert rates >= {rate / 2, rate, rate * 2}
    assert len(search(bowl(0.01))) == 3


def test_a_librarys_rate_is_searched_along_the_pages_grid():
    runs = libraries.tune(lambda rate: libraries.Run(bowl(3e-3)(1, rate), 1, 1.0, 0.0))
    assert list(runs) == [3e-2, 1e-2, 3e-3, 1e-3]


def test_a_search_backs_away_from_divergence():
    runs = search(bowl(0.01 / 64, diverges_at=0.001))
    assert _leads.best_by_steps(runs)[100]["values"] == {"learning_rate": 0.01 / 64}


def test_a_longer_schedule_that_diverges_is_retried_near_its_rate():
    def score(steps, learning_rate):
        limit = math.inf if steps == 100 else 0.01
        return bowl(0.01, limit)(steps, learning_rate)

    plan, runs = _search.Search(100, {"learning_rate": 0.01}, {}, [5.0]), []
    for steps, rate in [
        (100, 1e-5),
        (100, 0.005),
        (100, 0.01),
        (100, 0.02),
        (200, 0.01),
    ]:
        value = _records.number(score(steps, rate))
        values = {"learning_rate": rate}
        runs.append({"steps": steps, "values": values, "score": value, "seconds": 1})
    assert plan.next_trial(runs)[1:] == (200, {"learning_rate": 0.0025})


def test_a_search_walks_along_each_knob():
    def score(steps, learning_rate, momentum):
        return bowl(0.02)(steps, learning_rate) + (momentum - 0.5) ** 2

    knobs = _optimizers.CONTESTANTS["normuon"].knobs
    best = _leads.best_by_steps(search(score, (), knobs, momentum=0.85))[100]
    assert best["values"] == {"learning_rate": 0.02, "momentum": 0.5}


def test_a_shorter_period_must_pay_for_its_seconds():
    def score(steps, learning_rate, period):
        return bowl(0.01)(steps, learning_rate) + period / 1000

    knobs = _optimizers.CONTESTANTS["soap"].knobs
    runs = search(score, [10 - math.log(120)], knobs, period=40.0)
    assert _leads.best_by_steps(runs)[100]["values"]["period"] == 80


@pytest.mark.parametrize("needed", [40, 120, 700])
def test_a_peers_curve_is_extended_until_it_brackets_our_score(needed):
    target = 10 - math.log(needed)
    curve = _leads.curve({"tuning": search(bowl(0.02), [target]), "runs": []})
    assert _leads.steps_to(curve, target) == (pytest.approx(needed, rel=1e-3), "")


def test_schedules_that_ran_with_worse_knobs_give_a_bound_and_are_run_again():
    def run(steps, values):
        penalty = values["momentum"] - 0.3
        score = bowl(0.01)(steps, values["learning_rate"]) + penalty
        return {"steps": steps, "values": values, "score": score, "seconds": steps}

    start, target = {"learning_rate": 0.01, "momentum": 0.5}, 10 - math.log(200)
    runs = [run(steps, start) for steps in (100, 141, 282)]
    runs.append(run(100, start | {"momentum": 0.3}))
    row = {"tuning": runs, "runs": []}
    stale = pytest.approx(200 * math.exp(0.2))
    assert _leads.steps_needed(row, target) == (stale, "under ")
    assert _leads.steps_needed(row, 0) == (282, "about ")
    knobs = {"momentum": _optimizers.Knob(0.5, (0.3, 0.5))}
    while trial := _search.Search(100, start, knobs, [target]).next_trial(runs):
        runs.append(run(trial.steps, trial.values))
    assert _leads.steps_needed(row, target) == (pytest.approx(200), "")


def test_a_curve_is_never_extrapolated():
    curve = _leads.curve({"tuning": search(bowl(0.01), [-99]), "runs": []})
    assert _leads.steps_to(curve, -99) == (max(curve), "over ")
    assert _leads.steps_to(curve, 99) == (100, "under ")


def test_a_peer_that_overfits_is_stopped_and_judged_by_its_best_schedule():
    def score(steps, learning_rate):
        return bowl(0.01)(100, learning_rate) + abs(math.log(steps / 141))

    curve = _leads.curve({"tuning": search(score, [-99]), "runs": []})
    assert list(curve) == [100, 141, 282]
    assert _leads.steps_to(curve, -99) == (141, "over ")


def test_a_lead_is_in_seconds_and_a_loss_shows_as_one():
    def run(steps, score, seconds=1):
        return {"steps": steps, "values": {}, "score": score, "seconds": seconds}

    def peer(step_seconds):
        tuning, fresh = [run(100, 9), run(400, 1)], [run(100, 2), run(100, 4)]
        return {"tuning": tuning, "runs": fresh, "step_seconds": step_seconds}

    ours = {"runs": [run(100, 1.5, 4), run(100, 2.5, 4)]}
    record = {"optimizers": {"kfac": ours, "adam": peer(0.04), "soap": peer(0.01)}}
    assert str(_leads.over(record, "kfac", ["adam"])) == "2.00"
    assert str(_leads.over(record, "kfac", ["adam", "soap"])) == "0.50"


@pytest.mark.parametrize(
    ("lead", "repaid"),
    [((2.0, ""), "8"), ((0.5, ""), "never"), ((0.5, "over "), "unknown")],
)
def test_compiling_is_repaid_only_by_a_lead(lead, repaid, monkeypatch):
    monkeypatch.setattr(_leads, "over", lambda *_: _leads.Lead(*lead))
    rows = {"kfac": {"compile_seconds": 5}, "adam": {"compile_seconds": 1}}
    assert _tables._repaid({"optimizers": rows}, ["adam"]) == repaid


def command(module, folder, *extra):
    flags = [f"--races={folder / 'toy.py'}", "--size=small"]
    if module in (tune, race, ablation):
        flags += [f"--settings={folder / 'settings.json'}"]
    flags += [f"--output={folder}"] * (module is not tune)
    commands.run(module, *flags, *extra)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    (folder / "toy.py").write_text(JOB)
    command(tune, folder, "--optimizers=kfac,adam")
    command(race, folder, "--optimizers=kfac,adam,sgd", "--seeds=2")
    return folder


@pytest.fixture
def folder(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "plot", lambda *_: None)  # `finished` has drawn one.
    return shutil.copytree(finished, tmp_path, dirs_exist_ok=True)


def runs_of(folder, name):
    entry = _records.read(folder / "settings.json")["toy"]["optimizers"][name]
    return [(run["steps"], run["values"], run["score"]) for run in entry["runs"]]


def test_a_users_job_is_tuned_raced_on_new_seeds_and_reported(finished):
    record = _records.read(finished / "toy.json")
    rows = record["optimizers"]
    assert [run["seed"] for run in rows["kfac"]["runs"]] == [1, 2]
    assert len(rows["sgd"]["tuning"]) >= 3  # The race had to tune it first.
    text = (finished / "results.md").read_text(encoding="utf-8")
    assert f"| toy | {_leads.over(record, 'kfac', ['adam'])} |" in text
    assert "With no tuning" in text and r"error \| \<b\>" in text
    assert (finished / "races.png").stat().st_size > 1000


def test_the_recorded_command_runs_again(folder, finished):
    before = _records.read(folder / "toy.json")
    line = before["command"].replace(str(finished), str(folder))
    assert shlex.split(line)[:3] == ["python", "-m", "benchmarks.race"]
    (folder / "toy.json").unlink()
    commands.run(race, *shlex.split(line)[3:])
    first, again = (
        [run["score"] for run in record["optimizers"]["kfac"]["runs"]]
        for record in (before, _records.read(folder / "toy.json"))
    )
    assert first == again


def test_report_gives_leads_from_the_tuning_runs_and_marks_them(tmp_path):
    def runs(step_seconds, scores, **knobs):
        values = {"learning_rate": 0.1, **knobs}
        made = [
            {"steps": n, "values": values, "score": x, "seconds": n * step_seconds}
            for n, x in scores.items()
        ]
        return {"runs": made}

    ours, adam = runs(0.02, {100: 2}), runs(0.015, {100: 3, 400: 1}, b2=0.9)
    section = {"source": "points", "machines": [_records.machine()]}
    section["optimizers"] = {"kfac": ours, "adam": adam}
    _records.write(path := tmp_path / "small.json", {"toy": section})
    commands.run(report, f"--settings={path}", f"--output={tmp_path / 'new'}")
    text = (tmp_path / "new/results.md").read_text(encoding="utf-8")
    # AdamW needs 200 steps, which take it 3 seconds against our 2.
    assert "| toy (tuning seed) | 1.50 |" in text and "2.00 in steps" in text


def test_a_race_can_tune_first_and_keep_to_the_tuning_seed(finished, folder):
    settings = _records.read(folder / "settings.json")
    del settings["toy"]["optimizers"]["kfac"]["runs"][1:]
    _records.write(folder / "settings.json", settings)
    flags = "--tune=kfac", "--nofresh", f"--lock={folder / 'lock'}"
    command(race, folder, "--optimizers=kfac,adam", *flags)
    assert runs_of(folder, "kfac")[:3] == runs_of(finished, "kfac")[:3]
    rows = _records.read(folder / "toy.json")["optimizers"]
    assert [run["seed"] for run in rows["kfac"]["runs"]] == [0]
    assert not rows["adam"]["runs"] and rows["adam"]["step_seconds"] > 0
    assert "| toy (tuning seed) |" in (folder / "results.md").read_text("utf-8")


def test_tuning_goes_on_where_it_stopped(finished, folder):
    settings = _records.read(folder / "settings.json")
    del settings["toy"]["optimizers"]["adam"]["runs"][2:]
    _records.write(folder / "settings.json", settings)
    command(tune, folder, "--optimizers=adam", "--budget=1e-9")
    assert len(runs_of(folder, "adam")) == 2
    command(tune, folder, "--optimizers=adam")
    assert runs_of(folder, "adam")[:4] == runs_of(finished, "adam")[:4]


def test_a_peer_with_runs_of_other_lengths_only_is_tuned_and_raced(folder, capsys):
    settings = _records.read(folder / "settings.json")
    adam = settings["toy"]["optimizers"]["adam"]
    adam["runs"] = [adam["runs"][0] | {"steps": 40}]
    _records.write(folder / "settings.json", settings)
    with pytest.raises(UserError, match="budget ran out"):
        command(race, folder, "--optimizers=adam", "--budget=1e-9")
    assert "toy/adam is left out" in capsys.readouterr().out
    command(race, folder, "--optimizers=kfac,adam", "--seeds=1")
    assert "step_seconds" in _records.read(folder / "toy.json")["optimizers"]["adam"]


def test_restart_forgets_only_the_chosen_runs(finished, folder):
    command(tune, folder, "--optimizers=adam", "--restart", "--budget=1e-9")
    entries = _records.read(folder / "settings.json")["toy"]["optimizers"]
    assert not entries["adam"].get("runs")
    assert runs_of(folder, "kfac") == runs_of(finished, "kfac")


def test_runs_on_other_data_or_with_other_options_are_not_mixed_in(folder):
    with pytest.raises(UserError, match="tuned on 64 points, not on other"):
        command(tune, folder, "--text=other")
    settings = _settings.read(folder / "settings.json")
    settings["toy"]["optimizers"]["adam"]["options"] = {"b1": 0.5}
    job = jobs.load(str(folder / "toy.py"), "small", Paths())
    assert [
        bool(x.runs) for x in _settings.entries(settings, job, ["kfac", "adam"])
    ] == [True, False]


def test_one_that_does_not_compile_does_not_stop_the_rest(folder):
    settings = _records.read(folder / "settings.json")
    settings["toy"]["optimizers"]["sgd"] = {"options": {"nonsense": 1}}
    _records.write(folder / "settings.json", settings)
    with pytest.raises(UserError, match="toy/sgd did not compile"):
        command(race, folder, "--optimizers=adam,sgd", "--seeds=1")
    assert list(_records.read(folder / "toy.json")["optimizers"]) == ["adam"]


def test_the_summary_keeps_a_race_that_only_the_swap_ran(folder):
    record = _records.read(folder / "toy.json") | {"race": "other"}
    rows = record["optimizers"]
    record["optimizers"] = {"kfac_swap": rows["kfac"], "normuon": rows["adam"]}
    _records.write(folder / "other.json", record)
    commands.run(report, f"--output={folder}")
    lead = _leads.over(record, "kfac_swap", ["normuon"])
    assert f"| other |  | {lead} |" in (folder / "results.md").read_text("utf-8")


def test_report_names_a_file_that_it_cannot_use(folder):
    (folder / "vae.json").write_text('{"race": "vae"}')
    with pytest.raises(UserError, match=r"vae\.json is not a result"):
        commands.run(report, f"--output={folder}")


def test_the_ablation_runs_only_the_variants_that_change_the_program(
    folder, monkeypatch
):
    for replaced in ablation.VARIANTS.values():
        assert replaced.keys() <= vars(ablation.default).keys()
    kept = [ablation.DEFAULT, "No curvature", "Five iterations"]
    monkeypatch.setattr(ablation, "VARIANTS", {x: ablation.VARIANTS[x] for x in kept})
    with pytest.raises(UserError, match="no runs of NorMuon"):
        command(ablation, folder)
    command(tune, folder, "--optimizers=normuon")
    command(ablation, folder, "--seeds=1")
    rows = _records.read(folder / "ablation.json")["jobs"]["toy"]
    assert list(rows) == kept[:2]  # The toy has no hidden layer.
    assert len({row["runs"][0]["score"] for row in rows.values()}) == 2
    assert "| No curvature |" in (folder / "results.md").read_text(encoding="utf-8")


def test_breakdown_recovers_the_parts_from_differences(folder, monkeypatch):
    timed = _runner.Runner.step_seconds

    def modelled(self, steps, skip, repeats, learning_rate, **periods):
        timed(self, steps, skip, repeats, learning_rate=learning_rate, **periods)
        if not periods:
            return {"sgd": 1.0, "adam": 1.25}[self.optimizer]
        clock = skip + np.arange(steps * repeats).reshape(repeats, steps)
        due = [clock % period == 0 for period in periods.values()]
        return float(np.median(1.5 + (2 * due[0] + 8 * due[1]).mean(1)))

    monkeypatch.setattr(_runner.Runner, "step_seconds", modelled)
    command(breakdown, folder, "--step_rules=rms")
    (row,) = _records.read(folder / "breakdown.json")["rows"]
    parts = ("gradient", "Adam's step", "preconditioning", "statistics", "inverses")
    assert [row[part] / 1000 for part in parts] == [1, 1.25, 0.5, 2, 8]
    assert row["mean step"] / 1000 == pytest.approx(
        1.5 + 2 / row["statistics_period"] + 8 / row["inverse_period"]
    )


def test_compilation_adds_one_optimizer_a_command(folder):
    command(compilation, folder, "--optimizers=adam")
    command(compilation, folder, "--optimizers=sgd")
    adam, sgd = _records.read(folder / "compilation.json")["rows"]
    assert 0 < sgd["of which tracing"] < sgd["seconds"]
    text = (folder / "results.md").read_text(encoding="utf-8")
    assert f"| {sgd['seconds'] / adam['seconds']:.3g} |" in text
    with pytest.raises(UserError, match="once for each"):
        command(compilation, folder, "--optimizers=adam,sgd")


def test_a_deadline_leaves_fewer_steps_after_compiling(folder, monkeypatch):
    monkeypatch.setattr(_runner.Runner, "step_seconds", lambda *args, **kwargs: 2.0)
    command(deadline, folder, "--optimizers=adam", "--seconds=100")
    (row,) = _records.read(folder / "deadline.json")["rows"]
    assert row["steps"] == int((100 - row["compile s"]) / 2) < 50
    assert row["rates tried"] >= 3 and row["score"] < 0.5
    with pytest.raises(UserError, match="Raise --seconds"):
        command(deadline, folder, "--optimizers=adam", "--seconds=1")


def test_growth_reports_each_model_beside_adam(folder, monkeypatch):
    shapes = {name: growth.models("small")[name] for name in ("base", "10x batch")}
    toy = jobs.load(str(folder / "toy.py"), "small", Paths())
    monkeypatch.setattr(growth, "models", lambda size: shapes)
    monkeypatch.setattr(growth, "make_job", lambda *model: toy)
    monkeypatch.setattr(_runner.Runner, "step_seconds", lambda *args, **kwargs: 1e-3)
    commands.run(growth, f"--output={folder}", "--optimizers=sgd")
    text = (folder / "results.md").read_text(encoding="utf-8")
    assert re.search(r"\| 10x batch \| 6 \| 64 × 3 \| sgd \| 1 \|.* 1 \| 1 \|", text)


def test_the_largest_model_is_gpt2_small():
    shapes = growth.make_job(*growth.models("full")["50,257 words"]).param_shapes
    assert count(shapes) == 124_439_808


def test_the_schedule_warms_up_and_falls_to_zero():
    rates = _optimizers.schedule(2.0, 200)(jnp.array([0, 9, 105, 200]))
    np.testing.assert_allclose(rates, [0.2, 2, 1, 0], atol=1e-6)


@pytest.mark.parametrize("size", jobs.SIZES)
def test_committed_settings_name_real_jobs_and_optimizers(size):
    committed = commands.run(race, f"--size={size}", main=_cli.settings_path)
    for name, section in _settings.read(committed).items():
        assert name in jobs.NAMES
        assert set(section["optimizers"]) <= set(_optimizers.CONTESTANTS)


@pytest.mark.parametrize("name", jobs.NAMES)
def test_a_small_job_has_bundled_data_and_a_full_one_asks_for_more(name):
    job = jobs.load(name, "small", Paths())
    for optimizer in ("muon", "soap_orthogonal"):
        runner = _runner.Runner(job, optimizer)
        carry = jax.eval_shape(runner._start, job.param_shapes, runner._arguments(1))
        assert count(carry) > 2 * count(job.param_shapes)
    assert job.score.eval_shape(job.param_shapes, job.data).shape == ()
    found = jax.tree_util.keystr
    paths = "".join(
        found(path) for path, _ in jax.tree.leaves_with_path(job.param_shapes)
    )
    assert not job.edges or any(f"'{edge}'" in paths for edge in job.edges)
    if name in ("field", "operator", "surrogate", "pinn", *OWN_DATA):
        return  # These make their own data, which takes long at the full size.
    if name in ("gru", "ngram", "regression"):
        assert jobs.load(name, "full", Paths()).source == job.source
        return
    with pytest.raises(UserError, match="--size=small"):
        jobs.load(name, "full", Paths())


def as_matrices(tree):
    return jax.tree.map(lambda x: x.reshape(1, -1, x.shape[-1]), tree)


def test_normuon_gives_each_output_of_an_orthogonal_step_the_same_size():
    grads = {"a": normal(2, 3, 9), "b": normal(6, 9, seed=1)}
    tx = normuon.scale_by_normuon(as_matrices, 0.9)
    for name, step in jax.jit(tx.update)(grads, tx.init(grads))[0].items():
        polar = scipy.linalg.polar(grads[name].reshape(6, 9))[0]
        want = 0.2 * polar / np.sqrt(np.mean(polar**2, 0))
        assert_close(step.reshape(6, 9), want, 0.25)
        assert_close(np.sqrt(np.mean(step.reshape(6, 9) ** 2, 0)), np.full(9, 0.2))


@pytest.mark.parametrize(("cost", "calls"), [(2**30, 1), (20_000, 2), (-1e9, 4)])
def test_stacks_that_share_a_call_get_their_own_results(monkeypatch, cost, calls):
    monkeypatch.setattr(_sharing, "LAUNCH_COST", cost)
    shapes = [(2, 3, 7), (1, 40, 33), (3, 5, 5), (1, 9, 2)]
    stacks, seen = [normal(*shape) for shape in shapes], []

    def cube(x):
        seen.append(x.shape)
        return x @ x.mT @ x

    for x, got in zip(stacks, _sharing.share_calls(cube, stacks), strict=True):
        assert_close(got, np.einsum("sij,skj,skl->sil", x, x, x), 1e-5)
    assert len(seen) == calls


def test_only_small_stacks_share_a_call():
    shapes = [(12, 512, 1408), (6, 1408, 512), (2, 576, 64), (1, 30, 20)]
    assert sorted(_sharing._plan_calls(shapes)) == [[0], [1], [2, 3]]


def test_soap_is_adam_in_the_eigenbasis():
    grads = [normal(4, 4, seed=i) for i in range(3)]
    tx = soap.scale_by_soap(as_matrices, 0.0, 100, orthogonal=False)
    state = tx.init(grads[0])
    for g in grads:
        step, state = jax.jit(tx.update)(g, state)
    u, _, vt = np.linalg.svd(grads[0])
    rotated = [u.T @ g @ vt.T for g in grads[1:]]
    second = 0.01 * (0.99 * rotated[0] ** 2 + rotated[1] ** 2) / (1 - 0.99**3)
    assert_close(step, u @ (rotated[1] / np.sqrt(second)) @ vt, 1e-3)


def test_cholesky_qr_is_a_qr():
    x = normal(2, 30, 30) * jnp.logspace(0, -3, 30)[:, None]
    q = soap.cholesky_qr(x)
    assert_close(
        np.abs(q.mT @ np.linalg.qr(x)[0]), np.tile(np.eye(30), (2, 1, 1)), 1e-3
    )


def test_prepare_pads_molecules_and_names_a_bad_line(tmp_path):
    lines = [
        "Elements,XYZ_Ang,HOMO_LUMO_gap_au",
        """"['O','H']","[[0,0,1],[0,1,0]]",0.25""",
    ]
    file = tmp_path / "qm9_part1.csv"
    file.write_text("\n".join(lines))
    argv = [f"--league_data={tmp_path}", f"--qm9={tmp_path}"]
    commands.run(prepare, *argv)
    found = np.load(tmp_path / "qm9.npz")
    assert found["elements"][0, :3].tolist() == [8, 1, 0] and found["gaps"] == 0.25
    file.write_text("\n".join([*lines, "C,nowhere,1"]))
    with pytest.raises(UserError, match="Line 3"):
        commands.run(prepare, *argv)


@pytest.mark.parametrize(
    "module, flag, message",
    [
        (tune, "--races=mnist", "--races cannot be 'mnist'. Use autoencoder"),
        (tune, "--size=huge", "--size cannot be 'huge'"),
        (tune, "--optimizers=lion", "--optimizers cannot be 'lion'. Use kfac"),
        (tune, "--budget=0", "--budget=0.0: It must be positive"),
        (race, "--seeds=0", "--seeds=0: It must be positive"),
        (race, "--laps=2", "Unknown command line flag 'laps'"),
        (race, "gpt", "Unexpected argument 'gpt'"),
        (race, "--settings=absent.json", "Cannot read absent.json"),
        (race, f"--races={_records.__file__}", "must define `load"),
        (breakdown, "--optimizers=adam", "cannot be 'adam'. Use kfac, kfac_unmarked"),
        (breakdown, "--step_rules=rsm", "--step_rules: .*rms.*rsm"),
    ],
)
def test_bad_flags_are_named(folder, module, flag, message):
    with pytest.raises(UserError, match=message):
        command(module, folder, flag)


def test_a_bad_guess_is_named(folder):
    section = {"optimizers": {"adam": {"start": {"steps": -1}}}}
    (folder / "settings.json").write_text(json.dumps({"toy": section}))
    with pytest.raises(UserError, match=r"toy/adam .* positive numbers"):
        command(tune, folder)


def test_absls_help_lists_a_commands_own_flags():
    listed = commands.run(race, main=lambda: flags.FLAGS.module_help(race))
    assert "--league_data" in listed and "--restart" not in listed


def test_both_ways_to_accumulate_take_the_same_first_step(folder):
    toy = jobs.load(str(folder / "toy.py"), "small", Paths())
    recipe, multi = (
        _runner.Runner(toy, name, {"damping": 1e6}).run(1).score
        for name in ("kfac_accumulating", "kfac_multi_steps")
    )
    assert recipe == pytest.approx(multi, rel=1e-4)
    assert recipe < toy.score(toy.params(0), toy.data)
