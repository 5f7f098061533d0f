"""The prompts of a conversation that the model takes part in as it grows."""

import numpy as np

from frictive.data.chat.messages import Chat
from frictive.data.chat.tokens import SPLIT
from frictive.data.encoder import Encoder

CONTEXT = 4  # tokens that are decoded before a reply, since a tokenizer may drop the space that starts a text


class History:
    """Each prompt has the text that the chat template gives at inference.

    Where that text repeats a reply as the model wrote it, the prompt keeps the tokens that were drawn, which need not
    be those that the tokenizer would choose. So a turn extends the one before it, unless the template rewrites that.
    """

    def __init__(self, encoder: Encoder, chat: Chat, tokens: np.ndarray) -> None:
        """`tokens` are those of the first prompt, `chat`."""
        self._encoder = encoder
        self._text = encoder.prompt_text(chat)
        self._tokens = tokens
        self._turns: list[tuple[str, np.ndarray]] = []  # the text and tokens of each prompt with its reply

    def next_prompt(self, drawn: list[int], chat: Chat) -> np.ndarray:
        """`drawn` is the reply to the last prompt, without its stop token. `chat` has it, and what has followed it."""
        context = self._tokens[-CONTEXT:].tolist()
        before, after = self._encoder.tokenizer.decode([context, context + drawn], clean_up_tokenization_spaces=False)
        self._turns.append((self._text + after[len(before) :], np.append(self._tokens, np.array(drawn, np.int32))))

        self._text = self._encoder.prompt_text(chat)
        rendered = self._encoder.tokens.rendered
        for text, tokens in reversed(self._turns):
            if self._text.startswith(text):
                self._tokens = np.append(tokens, rendered(SPLIT + self._text[len(text) :]))
                return self._tokens
        self._tokens = rendered(self._text)
        return self._tokens
