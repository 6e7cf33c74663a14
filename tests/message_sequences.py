"""Prompts that `sft`, `chat`, the server and the exported template must render alike."""

SYSTEM, DEVELOPER, USER, REPLY = (
    {"role": role, "content": f"{role[0]} the"}
    for role in ("system", "developer", "user", "assistant")
)
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"x": "é"}}}
MESSAGE_SEQUENCES = {
    "name": [USER | {"name": "tom"}],
    "adjacent user messages": [USER, USER],
    "adjacent system messages": [SYSTEM, DEVELOPER, USER],
    "adjacent replies": [USER, REPLY, REPLY, USER],
    "opening reply": [REPLY, USER],
    "system message and opening reply": [SYSTEM, REPLY, USER],
    "later system messages": [USER, REPLY, SYSTEM, USER, SYSTEM],
    "text parts": [
        USER | {"content": [{"type": "text", "text": text} for text in ("t", "he")]},
        REPLY | {"content": [{"type": "text", "text": text} for text in ("t", "he")]},
        USER,
    ],
    "tool call": [
        USER,
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "content": "1", "tool_call_id": "1"},
        REPLY,
        USER,
    ],
}
