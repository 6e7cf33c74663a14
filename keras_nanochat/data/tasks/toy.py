"""Data for tiny models: Python's bundled documentation, and generated conversations."""

import ast
import collections
import math
import operator
import pydoc_data.topics
import random
import re
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from keras_nanochat.data.tasks.gsm8k import parse_tool_calls

OPERATIONS = {
    "+": (operator.add, "plus"),
    "-": (operator.sub, "minus"),
    "*": (operator.mul, "times"),
}
ARITHMETIC_TEMPLATES = (
    "What is {}?",
    "What is {}?",
    "what is {}",
    "What's {}?",
    "Calculate {}.",
    "{}",
    "{}?",
)
COUNTING_TEMPLATES = (
    "How many {letter} are in {word}?",
    "how many {letter} in {word}",
    "Count the letter {letter} in {word}.",
    "How many times does {letter} appear in {word}?",
)
SKILLS = "I can add, subtract and multiply numbers up to 999, and count a letter in a word."
SMALL_TALK = {
    ("Hello", "Hi", "Hey", "Hi there", "Good morning", "How are you"): (
        "Hello! Ask me a sum, such as 347 * 12."
    ),
    (
        "Who are you",
        "What are you",
        "What is your name",
        "Tell me about yourself",
        "Who made you",
    ): ("I am a toy nanochat, trained in a few minutes with keras_nanochat."),
    ("What can you do", "Help", "What do you know", "How can you help me"): SKILLS,
    ("Thanks", "Thank you", "Great", "OK"): "You are welcome!",
    ("Bye", "Goodbye", "See you"): "Goodbye!",
}
OTHER_QUESTIONS = ("What is {}?", "Tell me about {}.", "Why is {}?", "Who {}?", "How {}?", "{}")
FALLBACK_REPLY = "I am only a toy, so I do not know. Ask me a sum!"
MIN_DOCUMENT_LENGTH = 200
TEXT_REQUESTS = (
    "Tell me a story about {}.",
    "Tell me a story about {}.",
    "tell me a story about {}",
    "Write a story about {}.",
    "Can you tell me a short story about {}?",
    "Write a text about {}.",
    "Tell me about {}.",
)
OPEN_TEXT_REQUESTS = ("Tell me a story.", "Tell me a short story.", "Write something.")
OPEN_REQUEST_FRACTION = 0.05
WRITER_SKILLS = "I can add, subtract and multiply numbers up to 999, and write about a topic."
# A topic is in a text's first characters, so that a tiny model can learn to copy it from a request.
TOPIC_CHARACTERS = 80
# The article and the noun of a phrase such as "a big dog named".
NOUN_PHRASE = re.compile(r"\b(an?) (?!time\b)(?:\w+,? ){0,2}?(\w+)(?= named| called| who| that|\.)")


def load_python_docs() -> list[str]:
    """Returns Python's reference topics and the docstrings of top-level stdlib modules."""
    documents = list(pydoc_data.topics.topics.values())
    node_types = (ast.Module, ast.ClassDef, ast.FunctionDef)
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        nodes = (n for n in ast.walk(ast.parse(path.read_bytes())) if isinstance(n, node_types))
        documents.append("\n\n".join(filter(None, map(ast.get_docstring, nodes))))
    texts = (re.sub(r"[ \t]+", " ", re.sub(r"([-=*+~])\1{3,}", "", text)) for text in documents)
    unique_documents = sorted({text for text in texts if len(text) >= MIN_DOCUMENT_LENGTH})
    random.Random(0).shuffle(unique_documents)
    return unique_documents


def is_validation_key(*key: int | str) -> bool:
    """Returns whether the question `key` is in the 10% validation split, for all templates."""
    return random.Random(repr(key)).random() < 0.1


class QuestionGenerator:
    """Generates `(question, reply)` pairs for the training or the validation split."""

    def __init__(self, texts: Sequence[str], is_validation: bool) -> None:
        self.is_validation, self.rng = is_validation, random.Random(is_validation)
        self.text = " ".join(texts).split()
        words = {word for word in self.text if re.fullmatch("[a-z]{3,12}", word)}
        self.words = sorted(word for word in words if is_validation_key(word) == is_validation)

    def generate_arithmetic(self) -> tuple[str, str]:
        """Returns an addition, subtraction or multiplication question and its reply."""
        choice = self.rng.choice
        while True:
            a, b = (self.rng.randrange(choice((10, 100, 1000, 1000))) for _ in "ab")
            symbol = choice(list(OPERATIONS))
            if is_validation_key(a, symbol, b) == self.is_validation:
                break
        function, word = OPERATIONS[symbol]
        operator_text = choice((f" {symbol} ", f" {symbol} ", symbol, f" {word} "))
        question = choice(ARITHMETIC_TEMPLATES).format(f"{a}{operator_text}{b}")
        value = function(a, b)
        return question, f"<<{a}{symbol}{b}={value}>> That is {value}."

    def generate_counting(self) -> tuple[str, str]:
        """Returns a question about a letter's count in a word, and its reply."""
        word = self.rng.choice(self.words)
        letter = self.rng.choice(word + "aeioursty")
        question, count = self.rng.choice(COUNTING_TEMPLATES), word.count(letter)
        # The leading space gives the word the same tokens as in the question, for copying.
        reply = f'<<" {word}".count("{letter}")={count}>> I count {count}.'
        return question.format(letter=letter, word=word), reply

    def generate_small_talk(self) -> tuple[str, str]:
        """Returns a greeting or a question about the model, and its reply."""
        questions, reply = self.rng.choice(list(SMALL_TALK.items()))
        question = self.rng.choice(questions) + self.rng.choice(("", "?", "!", "."))
        return self.rng.choice((question, question.lower())), reply

    def generate_unanswerable(self) -> tuple[str, str]:
        """Returns a question made of random corpus words, and `FALLBACK_REPLY`."""
        start = self.rng.randrange(len(self.text))
        words = (w for w in self.text[start : start + self.rng.randint(2, 7)] if w.isalpha())
        return self.rng.choice(OTHER_QUESTIONS).format(" ".join(words) or "it"), FALLBACK_REPLY

    def get_exchange_weights(self) -> dict[Callable[[], tuple[str, str]], int]:
        """Returns the relative frequency of each kind of exchange."""
        return {
            self.generate_arithmetic: 11,
            self.generate_counting: 6,
            self.generate_small_talk: 2,
            self.generate_unanswerable: 1,
        }

    def generate_conversations(self, count: int) -> Iterator[dict[str, list[dict]]]:
        """Yields `count` conversations of one or two exchanges."""
        generators, weights = zip(*self.get_exchange_weights().items(), strict=True)
        for _ in range(count):
            messages: list[dict] = []
            for generate in self.rng.choices(generators, weights, k=self.rng.choice((1, 2))):
                question, reply = generate()
                messages.append({"role": "user", "content": question})
                messages.append({"role": "assistant", "content": parse_tool_calls(reply)})
            yield {"messages": messages}


class CorpusQuestionGenerator(QuestionGenerator):
    """Replaces counting letters by requests for a text, which the openings of `texts` answer."""

    def __init__(self, texts: Sequence[str], max_reply_characters: int) -> None:
        super().__init__([], is_validation=False)
        self.excerpts = collections.defaultdict(list)  # by topic
        for text in texts:
            excerpt = _truncate_at_sentence(text, max_reply_characters)
            self.excerpts[_find_topic(excerpt)].append(excerpt)
        # Rare topics get more than their share, or a model would always write about the commonest.
        self.topics = [
            x for x, texts in self.excerpts.items() for _ in range(math.isqrt(len(texts)))
        ]

    def get_exchange_weights(self) -> dict[Callable[[], tuple[str, str]], int]:
        return {self.generate_arithmetic: 9, self.generate_small_talk: 3, self.generate_text: 8}

    def generate_small_talk(self) -> tuple[str, str]:
        question, reply = super().generate_small_talk()
        return question, WRITER_SKILLS if reply == SKILLS else reply

    def generate_text(self) -> tuple[str, str]:
        """Returns a request for a text about a topic, and an excerpt that starts with it."""
        topic = self.rng.choice(self.topics)
        has_topic = topic and self.rng.random() > OPEN_REQUEST_FRACTION
        request = self.rng.choice(TEXT_REQUESTS if has_topic else OPEN_TEXT_REQUESTS)
        return request.format(topic), self.rng.choice(self.excerpts[topic])


def _find_topic(text: str) -> str:
    """Returns the first English noun phrase of the opening, or else its longest word."""
    if phrase := NOUN_PHRASE.search(text[:TOPIC_CHARACTERS]):
        return f"{phrase[1]} {phrase[2]}"
    return max(re.findall(r"\w{1,15}", text[: TOPIC_CHARACTERS // 2]), key=len, default="")


def _truncate_at_sentence(text: str, max_characters: int) -> str:
    """Returns the complete sentences in the first `max_characters`, without calculator markup."""
    text = re.sub("<<|>>", " ", text.strip())[:max_characters]
    sentences = re.match(r'.*[.!?。]"?', text, re.DOTALL)
    return sentences[0] if sentences else text
