"""Top-k dictionaries from sparsify's and SAELens's own trainers, on rows held in memory.

Each function writes its dictionary to `folder` in its package's format, and returns the seconds
that training took. Both have AuxK on, for latents silent through a tenth of the run.
"""

import contextlib
import io
import os
import types

import torch
from bench_tools import timed

os.environ.setdefault("SPARSIFY_DISABLE_TRITON", "1")  # its kernels need a GPU


class Replay(torch.nn.Module):
    """Stands in for the language model that sparsify wants: a token's activations are its row."""

    device = torch.device("cpu")

    def __init__(self, x):
        super().__init__()
        self.rows = torch.nn.Embedding.from_pretrained(torch.from_numpy(x))
        self.dummy_inputs = {"ids": torch.zeros(1, 1, dtype=torch.long)}

    base_model = property(lambda self: self)

    def forward(self, ids):
        return self.rows(ids)


def batches(rows, batch, steps):
    passes = [torch.randperm(rows) for _ in range(-(-steps * batch // rows))]
    return torch.cat(passes)[: steps * batch].view(steps, batch)


@contextlib.contextmanager
def quiet():
    torch.manual_seed(0)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield


@quiet()
def sparsify(x, folder, latents, k, batch, steps, rate, optimizer="adam", auxk=1 / 32):
    from sparsify import SaeConfig, TrainConfig, Trainer

    config = TrainConfig(
        SaeConfig(num_latents=latents, k=k),
        batch_size=1,
        hookpoints=["rows"],
        optimizer=optimizer,
        lr=rate,
        lr_warmup_steps=steps // 20,
        auxk_alpha=auxk,
        dead_feature_threshold=steps * batch // 10,
        save_every=steps + 1,
        log_to_wandb=False,
    )
    data = [{"input_ids": ids} for ids in batches(len(x), batch, steps)]
    trainer = Trainer(config, data, Replay(x))
    trainer.save = types.MethodType(lambda _: None, trainer)  # writing files is not timed
    seconds = timed(trainer.fit)[1]
    if optimizer == "signum":
        trainer.optimizers[0].eval()  # it is schedule-free
    trainer.saes["rows"].save_to_disk(folder)
    return seconds


@quiet()
def saelens(x, folder, latents, k, batch, steps, rate):
    from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
    from sae_lens.config import SAETrainerConfig
    from sae_lens.training.sae_trainer import SAETrainer

    config = SAETrainerConfig(
        steps * batch,
        batch,
        lr=rate,
        lr_end=0,
        lr_warm_up_steps=steps // 20,
        lr_decay_steps=steps // 2,
        dead_feature_window=steps // 10,
        n_batches_for_norm_estimate=(extra := max(1, 8192 // batch)),
    )
    sae = TopKTrainingSAE(
        TopKTrainingSAEConfig(
            x.shape[1], latents, k=k, normalize_activations="expected_average_only_in"
        )
    )
    rows = torch.from_numpy(x)
    sae.b_dec.data = rows[:8192].mean(0) * x.shape[1] ** 0.5 / rows[:8192].norm(dim=1).mean()
    data = (rows[ids] for ids in batches(len(x), batch, steps + extra))
    seconds = timed(SAETrainer(config, sae, data).fit)[1]
    sae.save_inference_model(folder)
    return seconds
