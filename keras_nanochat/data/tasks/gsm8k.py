"""GSM8K's answer format: calculator calls such as `<<12/60=0.2>>`, and a final `#### NUMBER`."""

import decimal
import re

FINAL_ANSWER = re.compile(r"#### (-?[0-9.,]+)")  # Upstream's. Its first match is graded.
_NUMBER = r"-?(?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]+)?"
_VALID_FINAL_ANSWER = re.compile(rf"#### {_NUMBER}\s*")


def parse_tool_calls(text: str) -> list[dict[str, str]]:
    """Splits `text` into reply parts. Tool calls have the form `<<12/60=0.2>>`."""
    parts = []
    for index, segment in enumerate(re.split(r"<<([^>]+)>>", text)):
        if index % 2:
            call, result = segment.rsplit("=", 1) if "=" in segment else (segment, "")
            parts += [{"type": "python", "text": call}, {"type": "python_output", "text": result}]
        else:
            parts.append({"type": "text", "text": segment})
    return parts


def has_final_answer(text: str) -> bool:
    """Returns whether the first `#### ` before a number is followed by that number alone."""
    match = FINAL_ANSWER.search(text)
    return bool(match and _VALID_FINAL_ANSWER.fullmatch(text, match.start()))


def normalize_answer(answer: object) -> str:
    """Returns a reference answer that can be graded. A number alone is the final answer."""
    text = str(answer)
    if re.fullmatch(_NUMBER, text.strip()):
        return f"#### {text.strip()}"
    if not has_final_answer(text):
        raise ValueError(
            f"its answer ends in {text[-40:]!r}, so no reply could match it; an answer must be a "
            "number, or end in '#### ' and a number"
        )
    return text


def match_answers(reply: str, reference: str) -> bool:
    """Returns whether both have the same number after `#### `.

    As in upstream, an integer must have the same digits. A decimal is compared by value.
    """
    if not all(matches := [FINAL_ANSWER.search(text) for text in (reply, reference)]):
        return False
    actual, expected = (match[1].replace(",", "") for match in matches if match)
    if "." in expected and all(re.fullmatch(_NUMBER, text) for text in (actual, expected)):
        return decimal.Decimal(actual) == decimal.Decimal(expected)
    return actual == expected
