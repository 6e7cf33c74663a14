// Builds the page's elements. Text from users and from the model is only ever inserted as text.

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

/** Marks the calls that the server ran. Each span covers `<<expression=result>>`, in code points. */
function buildReplyNodes({ reply, calculatorSpans = [] }) {
  const characters = [...reply];
  const getText = (start, end) => characters.slice(start, end).join("");
  const nodes = [];
  let offset = 0;
  for (const [start, end] of calculatorSpans) {
    const [, expression, result] = getText(start, end).match(/^<<(.*)=(.*)>>$/s);
    const calculation = cloneTemplate("calculation");
    calculation.querySelector("code").textContent = expression;
    calculation.querySelector("b").textContent = `= ${result}`;
    nodes.push(getText(offset, start), calculation);
    offset = end;
  }
  return [...nodes, getText(offset)];
}

function formatStatus(turn) {
  return [
    FINISH_LABELS[turn.finishReason],
    turn.tokenCount && `${turn.tokenCount} token${turn.tokenCount === 1 ? "" : "s"}`,
    turn.droppedCount && `${turn.droppedCount} oldest messages did not fit the context`,
  ].filter(Boolean).join(" · ");
}

export function updateTurn(element, turn) {
  element.querySelector(".reply").replaceChildren(...buildReplyNodes(turn));
  element.querySelector(".status").textContent = formatStatus(turn);
  showMessage(element.querySelector(".error"), turn.error);
}

export function findTurn(id) {
  return document.getElementById(`turn-${id}`);
}

/** Shows `elements`, and keeps the scroll position and the focus of an editor among them. */
export function replaceTurns(elements) {
  const container = document.getElementById("turns");
  const { scrollTop } = container.parentElement;
  const focused = document.activeElement;
  container.replaceChildren(...elements);
  container.querySelectorAll("textarea").forEach(resizeTextarea);
  container.parentElement.scrollTop = scrollTop;
  if (container.contains(focused)) focused.focus({ preventScroll: true });
}

/** Returns a turn's element. `onSubmit` takes the prompt to generate from again. */
export function buildTurn(turn, isStreaming, canRegenerate, onEdit, onSubmit) {
  const element = cloneTemplate("turn");
  element.id = `turn-${turn.id}`;
  element.classList.toggle("streaming", isStreaming);
  element.querySelector(".prompt").textContent = turn.prompt;
  element.querySelector(".regenerate").hidden = !canRegenerate;
  element.querySelector(".regenerate").onclick = () => onSubmit(turn.prompt);
  element.querySelector(".edit").onclick = onEdit;
  updateTurn(element, turn);
  return element;
}

export function buildEditor(turnId, text, onInput, onCancel, onSubmit) {
  const editor = cloneTemplate("editor");
  const textarea = editor.querySelector("textarea");
  editor.id = `turn-${turnId}`;
  textarea.value = text;
  textarea.oninput = () => onInput(textarea.value);
  editor.onreset = onCancel;
  editor.onsubmit = (event) => {
    event.preventDefault();
    if (textarea.value.trim()) onSubmit(textarea.value);
  };
  initializeTextarea(textarea);
  return editor;
}

export function buildHistoryItem(conversation, isCurrent, onOpen, onDelete) {
  const item = cloneTemplate("history");
  item.classList.toggle("current", isCurrent);
  item.querySelector(".open").textContent = conversation.turns[0].prompt.slice(0, 80);
  item.querySelector(".open").onclick = onOpen;
  item.querySelector(".delete").onclick = onDelete;
  return item;
}
