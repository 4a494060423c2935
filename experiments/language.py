"""A language model from `transformers`, opened at the output of one block."""

import contextlib
import gzip

import numpy as np
import torch
import transformers

CONTEXT, BATCH = 128, 16


class Reached(Exception):
    """Ends a pass at the block that is wanted."""


class Tapped:
    def __init__(self, name, block):
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        parts = self.model.base_model.children()
        self.block = next(part for part in parts if isinstance(part, torch.nn.ModuleList))[block]

    def contexts(self, path):
        """A text file, which may be gzipped, as shuffled contexts: [count, CONTEXT] tokens."""
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
            tokens = np.array(self.tokenizer(file.read(), add_special_tokens=False).input_ids)
        contexts = tokens[: len(tokens) // CONTEXT * CONTEXT].reshape(-1, CONTEXT)
        return np.random.default_rng(0).permutation(contexts)

    @torch.no_grad()
    def _run(self, tokens, change):
        def hook(block, inputs, output):
            is_tuple = isinstance(output, tuple)
            new = torch.tensor(np.asarray(change((output[0] if is_tuple else output).numpy())))
            return (new, *output[1:]) if is_tuple else new

        with self.block.register_forward_hook(hook):
            tokens = torch.from_numpy(tokens)
            return self.model(tokens, labels=tokens, use_cache=False).loss.item()

    def activations(self, contexts):
        """Yields [batch, CONTEXT, width] arrays."""
        found = []

        def keep(x):
            found.append(x)
            raise Reached

        for start in range(0, len(contexts), BATCH):
            with contextlib.suppress(Reached):
                self._run(contexts[start : start + BATCH], keep)
            yield found.pop()

    def loss(self, contexts, change=lambda x: x):
        """The next token's cross-entropy, with the block's output passed through `change`."""
        parts = np.array_split(contexts, -(-len(contexts) // BATCH))
        return np.average([self._run(part, change) for part in parts], weights=[*map(len, parts)])


def recovered(spliced, clean, ablated):
    """The share of the loss that zeroing the block's output adds, and the splice takes back."""
    return (ablated - spliced) / (ablated - clean)
