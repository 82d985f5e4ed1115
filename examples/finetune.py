"""Fine-tunes MiniLM-L6 from Hugging Face to classify texts, whole or with LoRA.

python -m examples.finetune --optimizer=kfac,adam
python -m examples.finetune --text=reviews.csv --config.method=whole

With no --text, it learns who speaks each line of Shakespeare's Coriolanus.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import flags

import kfac_lite
from examples import cli, labelled_text, minilm, runs
from examples.errors import UserError
from kfac_lite import accumulators, baselines, losses

MOST_HELD_OUT = 1000


def loss_fn(params: Any, batch: Any) -> jax.Array:
    logits = minilm.classify(params, batch[0])
    # K-FAC: the loss comes from kfac_lite.losses instead of optax.
    return losses.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()


@jax.jit
def evaluate(params: Any, test: Any) -> dict[str, jax.Array]:
    def scores(batch: Any) -> dict[str, jax.Array]:
        logits, labels = minilm.classify(params, batch[0]), batch[1]
        entropy = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        wrong = logits.argmax(-1) != labels
        return {"test_loss": entropy.mean(), "test_error_percent": 100 * wrong.mean()}

    return accumulators.mean_over_chunks(scores, test, chunk_size=50)


def train(run: runs.Run) -> None:
    config, (trained, frozen, split, test) = run.config, run.data

    def sample(split: Any, number: Any) -> Any:
        key = jax.random.fold_in(jax.random.key(config.seed), number)
        rows = jax.random.randint(key, (config.batch_size,), 0, len(split[1]))
        return jax.tree.map(lambda x: x[rows], split)

    rate = baselines.warmup_cosine(config.learning_rate[run.optimizer], run.length)
    if run.optimizer == "kfac":
        # K-FAC: it takes the loss, a batch, and the parameters with the frozen ones.
        example = jax.eval_shape(sample, split, 0)
        tx = kfac_lite.kfac(rate, loss_fn, example, example_params=trained | frozen)
    else:
        tx = baselines.adam(rate, weight_decay=0.01)
    pretrained = {part: part == "encoder" for part in trained}
    tx = optax.chain(tx, optax.masked(optax.scale(config.pretrained_share), pretrained))

    def train_step(state: runs.State, frozen: Any, split: Any) -> Any:
        number, params, opt_state, _ = state
        batch = sample(split, number)
        loss, grads = jax.value_and_grad(lambda p: loss_fn(p | frozen, batch))(params)
        # K-FAC: it needs the batch and all the parameters, which AdamW ignores.
        updates, opt_state = tx.update(
            grads, opt_state, params, batch=batch, full_params=params | frozen
        )
        params = optax.apply_updates(params, updates)
        return runs.State(number + 1, params, opt_state), runs.Trace({"loss": loss})

    state = run.start(lambda p: runs.State(jnp.int32(0), p, tx.init(p)), trained)
    step = run.compile(train_step, state, frozen, split)
    for _ in run.steps():
        state, trace = step(state, frozen, split)
        run.add(trace)
        if run.is_due:
            run.log(state, evaluate(state.params | frozen, test))


def define_flags() -> None:
    rates = {"kfac": 12e-3, "adam": 3e-3}
    config = cli.config(method="lora", rank=8, length=32, batch_size=16)
    config.learning_rate = rates
    # The model's pretrained weights take a smaller share of the rate than new ones.
    config.pretrained_share = 0.02
    cli.define_flags(config, 100, tuple(rates), many_devices=False)
    flags.DEFINE_string("text", None, 'A CSV file with the columns "text" and "label".')
    flags.DEFINE_string("model_dir", None, "The model's files, to work offline.")


def main() -> dict[str, runs.Run]:
    config, path = cli.start(method=["lora", "whole"]), flags.FLAGS.text
    if not 2 < config.length <= minilm.LONGEST:
        raise UserError(f"--config.length must be from 3 to {minilm.LONGEST} tokens.")
    data = labelled_text.from_csv(path) if path else labelled_text.speakers(None, 6)
    weights, tokenize = minilm.load(flags.FLAGS.model_dir)
    print(f"The outputs of {minilm.NAME} match those of the original.")
    tokens, classes = tokenize(data.texts), len(data.classes)
    cut = np.count_nonzero(tokens[:, config.length :].any(1))
    print(
        f"Data: {len(tokens):,} texts with {classes} labels. {cut:,} are cut off at "
        f"--config.length={config.length} tokens."
    )
    train_rows, test_rows = data.split()
    split, test = (
        (tokens[rows, : config.length], data.labels[rows])
        for rows in (train_rows, test_rows[:MOST_HELD_OUT])
    )

    rank = config.rank if config.method == "lora" else None
    trained = minilm.new_parts(weights, jax.random.key(config.seed), classes, rank)
    frozen = {"encoder": weights}
    if config.method == "whole":
        trained, frozen = trained | frozen, {}
    arrays, plotted = (trained, frozen, split, test), ("loss", "test_loss")
    return runs.compare("finetune", train, arrays, plotted, resumable=False)


if __name__ == "__main__":
    cli.run(define_flags, main)
