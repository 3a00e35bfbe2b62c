"""Speech recognizers that were trained with CTC, behind the interface that attacks use."""

from collections.abc import Sequence
from itertools import groupby, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from certlight.audio.clips import get_clip_lengths
from certlight.errors import InputError, require
from certlight.utils.importing import import_extra


class Recognizer(nn.Module):
    """Wraps a CTC model whose tokens are characters.

    Args:
        network: Maps (batch, samples) waveforms to (batch, frames, tokens) logits.
        tokens: The text of each token. The word delimiter must be a space.
        sample_rate: The sample rate that `network` expects, in Hz.
        blank: The index of the CTC blank token.
    """

    def __init__(self, network: nn.Module, tokens: Sequence[str], sample_rate: int, blank: int = 0) -> None:
        super().__init__()
        self.network = network
        self.tokens = list(tokens)
        self.sample_rate = sample_rate
        self.blank = blank

    def compute_logits(self, waveforms: Tensor) -> Tensor:
        """Return the (batch, frames, tokens) logits of unpadded (batch, samples) `waveforms`."""
        return self.network(waveforms)

    def forward(self, x: Tensor, lengths: Tensor) -> list[Tensor]:
        """Return the (frames, tokens) log-probabilities of each clip.

        Padding would change the output of most models, so only clips of equal length share a forward pass.
        """
        log_probs_by_index: dict[int, Tensor] = {}
        for length in lengths.unique().tolist():
            indices = (lengths == length).nonzero()[:, 0]
            log_probs = self.compute_logits(x[indices, 0, :length]).log_softmax(2)
            log_probs_by_index.update(zip(indices.tolist(), log_probs, strict=True))
        return [log_probs_by_index[index] for index in range(len(x))]

    def decode_greedy(self, log_probs: Tensor) -> str:
        """Return the text of the most probable token in each frame, with repeats merged and blanks removed."""
        token_ids = [token_id for token_id, _ in groupby(log_probs.argmax(1).tolist()) if token_id != self.blank]
        text = "".join(self.tokens[token_id] for token_id in token_ids)
        return " ".join(text.split())

    @torch.no_grad()
    def transcribe(self, x: Tensor, lengths: Tensor | None = None) -> list[str]:
        """Return the transcript of each clip. By default `lengths` are inferred from the padding."""
        if lengths is None:
            lengths = get_clip_lengths(x)
        return [self.decode_greedy(log_probs) for log_probs in self(x, lengths)]

    def normalize_text(self, text: str) -> str:
        """Return `text` as this model would output it: in the case of its vocabulary, with single spaces."""
        text = " ".join(text.split())
        vocabulary = set(self.tokens) - {self.tokens[self.blank]}

        def count_unknown_characters(candidate: str) -> int:
            return sum(character not in vocabulary for character in candidate)

        normalized_text = min((text, text.upper(), text.lower()), key=count_unknown_characters)
        unknown_characters = set(normalized_text) - vocabulary
        if unknown_characters:
            raise InputError(f"The model has no token for {min(unknown_characters)!r} in the target {text!r}.")
        return normalized_text

    def encode_text(self, text: str, frame_count: int) -> list[int]:
        """Return the token ids of normalized `text`, after checking that CTC can emit them in `frame_count` frames."""
        token_ids = [self.tokens.index(character) for character in text]
        # CTC needs a blank between two equal tokens.
        repeat_count = sum(first == second for first, second in pairwise(token_ids))
        min_frame_count = len(token_ids) + repeat_count
        require(
            min_frame_count <= frame_count,
            f"The target {text!r} is too long for its clip: it needs {min_frame_count} frames, and the clip has "
            f"{frame_count}.",
        )
        return token_ids

    def compute_ctc_losses(self, log_probs: Sequence[Tensor], targets: Sequence[Sequence[int]]) -> Tensor:
        """Return the (batch,) CTC losses of the token ids `targets`, given the output of `forward`."""
        padded_log_probs = nn.utils.rnn.pad_sequence(list(log_probs))
        flat_targets = torch.tensor([token_id for target in targets for token_id in target], dtype=torch.long)
        return F.ctc_loss(
            padded_log_probs,
            flat_targets.to(padded_log_probs.device),
            input_lengths=tuple(map(len, log_probs)),  # type: ignore[arg-type]
            target_lengths=tuple(map(len, targets)),  # type: ignore[arg-type]
            blank=self.blank,
            reduction="none",
        )


class HuggingFaceRecognizer(Recognizer):
    """Loads a Hugging Face CTC model that takes raw waveforms, such as wav2vec2.

    Args:
        name: A model name on the hub, or a local directory.
    """

    def __init__(self, name: str) -> None:
        transformers = import_extra("transformers", "speech")
        try:
            network = transformers.AutoModelForCTC.from_pretrained(name, trust_remote_code=False)
            feature_extractor = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot load {name} as a CTC model: {str(error).strip().splitlines()[0]}") from error
        require(
            network.main_input_name == "input_values",
            f"{name} must take raw waveforms (input_values); got a model that takes {network.main_input_name}.",
        )
        tokens = tokenizer.convert_ids_to_tokens(list(range(network.config.vocab_size)))
        word_delimiter = getattr(tokenizer, "word_delimiter_token", None)
        tokens = [" " if token == word_delimiter else token for token in tokens]
        network = network.float().requires_grad_(False)
        super().__init__(network, tokens, feature_extractor.sampling_rate, tokenizer.pad_token_id)
        self.normalizes_inputs = feature_extractor.do_normalize
        self.eval()

    def compute_logits(self, waveforms: Tensor) -> Tensor:
        length = waveforms.shape[1]
        min_length = self.sample_rate // 20
        require(length >= min_length, f"Clips for this model must have >= {min_length} samples; got {length}.")
        if self.normalizes_inputs:
            waveforms = F.layer_norm(waveforms, waveforms.shape[1:], eps=1e-7)
        return self.network(waveforms).logits
