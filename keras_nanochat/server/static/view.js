// Builds the page's elements. Text from users and from the model is only ever inserted as text.

// A finished calculator call, or an unfinished one at the end of the reply.
const CALCULATION = /<<([^<>\n]+)=([-+.e\d]+)>>|<<([\d("'][^<>\n=]*)=?$/g;
const FINISH_LABELS = { length: "Reached the token limit", aborted: "Stopped" };

function cloneTemplate(name) {
  return document.getElementById(`${name}-template`).content.firstElementChild.cloneNode(true);
}

export function showMessage(element, message) {
  element.textContent = message ?? "";
  element.hidden = !message;
}

export function resizeTextarea(textarea) {
  textarea.style.height = "auto";
  textarea.style.height = `${textarea.scrollHeight}px`;
}

/** Makes a textarea grow with its text. Enter submits, except on a touch screen or in an IME. */
export function initializeTextarea(textarea) {
  textarea.addEventListener("input", () => resizeTextarea(textarea));
  textarea.addEventListener("keydown", (event) => {
    const insertsNewline = event.shiftKey || matchMedia("(pointer: coarse)").matches;
    if (event.key !== "Enter" || event.isComposing || insertsNewline) return;
    event.preventDefault();
    textarea.form.requestSubmit();
  });
}

function buildReplyNodes(text) {
  const nodes = [];
  let offset = 0;
  for (const match of text.matchAll(CALCULATION)) {
    const calculation = cloneTemplate("calculation");
    calculation.querySelector("code").textContent = match[1] ?? match[3];
    calculation.querySelector("b").textContent = match[2] ? `= ${match[2]}` : "…";
    nodes.push(text.slice(offset, match.index), calculation);
    offset = match.index + match[0].length;
  }
  return [...nodes, text.slice(offset)];
}

function formatStatus(turn) {
  return [
    FINISH_LABELS[turn.finishReason],
    turn.tokenCount && `${turn.tokenCount} token${turn.tokenCount === 1 ? "" : "s"}`,
    turn.droppedCount && `${turn.droppedCount} oldest messages did not fit the context`,
  ].filter(Boolean).join(" · ");
}

export function updateTurn(element, turn) {
  element.querySelector(".reply").replaceChildren(...buildReplyNodes(turn.reply));
  element.querySelector(".status").textContent = formatStatus(turn);
  showMessage(element.querySelector(".error"), turn.error);
}

/** Returns a turn's element. `onSubmit` takes the prompt to generate from again. */
export function buildTurn(turn, canRegenerate, onSubmit) {
  const element = cloneTemplate("turn");
  element.querySelector(".prompt").textContent = turn.prompt;
  element.querySelector(".regenerate").hidden = !canRegenerate;
  element.querySelector(".regenerate").onclick = () => onSubmit(turn.prompt);
  element.querySelector(".edit").onclick = () => openEditor(element, turn.prompt, onSubmit);
  updateTurn(element, turn);
  return element;
}

function openEditor(element, prompt, onSubmit) {
  const editor = cloneTemplate("editor");
  const textarea = editor.querySelector("textarea");
  textarea.value = prompt;
  editor.onreset = () => editor.replaceWith(element);
  editor.onsubmit = (event) => {
    event.preventDefault();
    if (textarea.value.trim()) onSubmit(textarea.value);
  };
  element.replaceWith(editor);
  initializeTextarea(textarea);
  resizeTextarea(textarea);
  textarea.focus();
}

export function buildHistoryItem(conversation, isCurrent, onOpen, onDelete) {
  const item = cloneTemplate("history");
  item.classList.toggle("current", isCurrent);
  item.querySelector(".open").textContent = conversation.turns[0].prompt.slice(0, 80);
  item.querySelector(".open").onclick = onOpen;
  item.querySelector(".delete").onclick = onDelete;
  return item;
}
