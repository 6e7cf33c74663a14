// The page's state and event handlers. A conversation is a list of turns: a prompt and its reply.
// Tabs share the storage, so each change is applied to the stored conversation, never to a copy.

import * as api from "./api.js";
import * as settings from "./settings.js";
import * as storage from "./storage.js";
import * as view from "./view.js";

const SCROLL_MARGIN = 60; // pixels from the end, within which the page follows a reply
const [DOUBLE_CLICK_MS, DOUBLE_CLICK_PIXELS] = [500, 5];
const getElement = (id) => document.getElementById(id);
const promptInput = getElement("prompt");
const scroller = getElement("scroller");
const deletedConversations = []; // for Undo

let mode; // "chat", or "completion" for a base model
let conversationId;
let pending = null; // the running request's `turn`, `replacedIds`, `isNew` and `controller`
let lastSaved = null; // the last such request whose turn was stored
let lastClick = null;

function createId() {
  return crypto.getRandomValues(new Uint32Array(2)).join("-");
}

function loadTurns() {
  return storage.loadConversation(conversationId)?.turns ?? [];
}

function saveTurns(turns) {
  const isSaved = storage.saveConversation({ id: conversationId, mode, turns, updatedAt: Date.now() });
  if (!isSaved) showNotice("The browser's storage is full or blocked, so this chat will not be kept.");
}

/** Returns the stored turns with that of `request`, which follows them unless it replaces some. */
function mergeTurn(request) {
  const turns = loadTurns();
  if (!request) return turns;
  const isReplaced = ({ id }) => id === request.turn.id || request.replacedIds.includes(id);
  const index = turns.findIndex(isReplaced);
  return turns.filter((turn) => !isReplaced(turn)).toSpliced(index < 0 ? turns.length : index, 0, request.turn);
}

/** Tabs see each other's writes late, so one that saves at the same moment may undo ours. */
function repairLastSave() {
  if (!lastSaved) return;
  const { turn, replacedIds } = lastSaved;
  const isStale = ({ id, reply }) => (id === turn.id ? reply !== turn.reply : replacedIds.includes(id));
  if (loadTurns().some(isStale)) saveTurns(mergeTurn(lastSaved));
}

function showNotice(message) {
  view.showMessage(getElement("notice"), message);
}

function focusComposer() {
  // On a touch screen, that would cover the reply with the keyboard.
  if (!matchMedia("(pointer: coarse)").matches) promptInput.focus();
}

function setComposerText(text) {
  if (promptInput.value !== text) promptInput.value = text; // An assignment moves the caret.
  storage.writeValue("sessionStorage", "draft", text);
  view.resizeTextarea(promptInput);
  renderControls();
}

function openConversation(id) {
  finishReply();
  conversationId = id;
  // A reload restores this tab's conversation, and a new tab opens the latest one.
  storage.writeValue("sessionStorage", `current/${mode}`, id);
  renderPage();
  scroller.scrollTop = scroller.scrollHeight;
  focusComposer();
}

function deleteConversation(id) {
  if (id === conversationId) openConversation(createId());
  deletedConversations.push(storage.loadConversation(id));
  storage.deleteConversation(id);
  renderHistory();
  focusComposer();
}

function renderControls() {
  document.body.classList.toggle("busy", pending !== null);
  getElement("turns").ariaBusy = pending !== null;
  getElement("stop").hidden = pending === null;
  getElement("send").hidden = pending !== null;
  getElement("send").disabled = !mode || !promptInput.value.trim();
}

function renderHistory() {
  const items = storage.listConversations(mode).map((item) => {
    const openItem = () => {
      document.body.classList.remove("history-open");
      if (item.id === conversationId) focusComposer();
      else openConversation(item.id);
    };
    const deleteItem = () => deleteConversation(item.id);
    return view.buildHistoryItem(item, item.id === conversationId, openItem, deleteItem);
  });
  getElement("history").replaceChildren(...items);
  getElement("undo-bar").hidden = deletedConversations.length === 0;
}

/** Returns the element of a turn, or its editor if the turn has an edit in progress. */
function renderTurn(turn, canRegenerate) {
  const edit = storage.loadEdits(conversationId)[turn.id];
  const saveEdit = (text) => storage.saveEdit(conversationId, turn.id, text);
  const submit = (prompt) => generateReply(prompt, turn.id);
  if (edit === undefined) {
    const openEditor = () => {
      saveEdit(turn.prompt);
      renderPage();
      view.findTurn(turn.id).querySelector("textarea").focus();
    };
    return view.buildTurn(turn, turn === pending?.turn, canRegenerate, openEditor, submit);
  }
  const cancel = () => {
    saveEdit(undefined);
    renderPage();
    focusComposer();
  };
  const element = view.findTurn(turn.id); // An open editor is reused, to keep its selection.
  return element?.matches(".editor") ? element : view.buildEditor(turn.id, edit, saveEdit, cancel, submit);
}

/** Moves an edit to the composer if its turn is gone, after an earlier edit or in another tab. */
function recoverOrphanedEdits() {
  const turnIds = loadTurns().map((turn) => turn.id);
  for (const [id, text] of Object.entries(storage.loadEdits(conversationId))) {
    if (turnIds.includes(id)) continue;
    setComposerText([promptInput.value, text].filter(Boolean).join("\n\n"));
    storage.saveEdit(conversationId, id, undefined);
  }
}

function renderPage() {
  recoverOrphanedEdits();
  const turns = mergeTurn(pending);
  view.replaceTurns(turns.map((turn) => renderTurn(turn, mode === "completion" || turn === turns.at(-1))));
  getElement("welcome").hidden = turns.length > 0;
  renderHistory();
  renderControls();
}

function buildRequest(prompt, earlierTurns) {
  const { system, sampling } = settings.readSettings();
  if (mode === "completion") return ["v1/completions", { ...sampling, prompt }];
  const messages = system.trim() ? [{ role: "system", content: system }] : [];
  for (const turn of earlierTurns.filter((turn) => turn.reply)) {
    messages.push({ role: "user", content: turn.prompt }, { role: "assistant", content: turn.reply });
  }
  messages.push({ role: "user", content: prompt });
  return ["v1/chat/completions", { ...sampling, messages, truncation: "auto" }];
}

/** Generates a new turn, or one in place of `replacedId` and, in a chat, of the turns after it. */
async function generateReply(prompt, replacedId = null) {
  if (pending) return;
  const turns = loadTurns();
  const isNew = replacedId === null;
  const index = isNew ? turns.length : turns.findIndex(({ id }) => id === replacedId);
  const replacedIds = turns.slice(index, mode === "chat" ? undefined : index + 1).map(({ id }) => id);
  const turn = { id: createId(), prompt, reply: "", calculatorSpans: [], finishReason: "aborted" };
  const controller = new AbortController();
  pending = { turn, replacedIds, isNew, controller };
  showNotice(null);
  if (isNew) saveTurns(mergeTurn(pending));
  renderPage();
  view.findTurn(turn.id).scrollIntoView({ block: "nearest" });
  focusComposer();
  try {
    const request = buildRequest(prompt, turns.slice(0, index));
    for await (const chunk of api.streamCompletion(...request, controller.signal)) {
      const distance = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
      turn.reply += chunk.text;
      turn.calculatorSpans.push(...chunk.calculatorSpans);
      turn.finishReason = chunk.finishReason ?? turn.finishReason;
      turn.tokenCount = chunk.usage?.completion_tokens;
      turn.droppedCount = chunk.droppedCount;
      view.updateTurn(view.findTurn(turn.id), turn);
      if (distance < SCROLL_MARGIN) scroller.scrollTop = scroller.scrollHeight;
    }
  } catch (error) {
    if (controller.signal.aborted) return;
    Object.assign(turn, { error: settings.describeError(error, mode), finishReason: null });
    if (error.status === 401) requestApiKey();
  }
  if (!controller.signal.aborted) finishReply();
}

/** Ends the running request. Earlier turns are replaced only by a reply that has not failed. */
function finishReply() {
  if (!pending) return;
  const { turn, replacedIds, isNew, controller } = pending;
  controller.abort();
  const isDeleted = !storage.loadConversation(conversationId);
  if (!isDeleted && (isNew || (turn.reply && !turn.error))) {
    lastSaved = pending;
    saveTurns(mergeTurn(pending));
    storage.saveEdit(conversationId, replacedIds[0], undefined);
  } else {
    showNotice(turn.error);
  }
  pending = null;
  renderPage();
  if (turn.error) view.findTurn(replacedIds[0] ?? turn.id)?.scrollIntoView({ block: "end" });
}

function requestApiKey() {
  getElement("key-error").hidden = !api.hasApiKey();
  getElement("key-dialog").showModal();
}

async function connectToServer() {
  let model;
  try {
    model = await api.fetchModel();
  } catch (error) {
    showNotice(error.status === 401 ? "This server needs an API key." : error.message);
    if (error.status === 401) requestApiKey();
    return;
  } finally {
    getElement("reconnect").hidden = model !== undefined;
  }
  mode = document.body.dataset.mode = model.is_chat_model ? "chat" : "completion";
  document.title = getElement("model-name").textContent = model.id;
  const modelType = model.is_chat_model ? "Chat model" : "Base model";
  const contextLength = model.context_length.toLocaleString();
  getElement("model-details").textContent = `${modelType} · ${contextLength}-token context`;
  promptInput.placeholder = model.is_chat_model ? "Message" : "Text to continue";
  showNotice(null);
  const id = storage.readValue("sessionStorage", `current/${mode}`);
  openConversation(id ?? storage.listConversations(mode)[0]?.id ?? createId());
}

view.initializeTextarea(promptInput);
setComposerText(storage.readValue("sessionStorage", "draft") ?? "");
promptInput.oninput = () => setComposerText(promptInput.value);
getElement("composer").onsubmit = (event) => {
  event.preventDefault();
  if (pending || !mode || !promptInput.value.trim()) return;
  const prompt = promptInput.value;
  setComposerText("");
  generateReply(prompt);
};
for (const example of getElement("examples").children) {
  example.onclick = () => generateReply(example.textContent);
}
getElement("stop").onclick = () => {
  finishReply();
  focusComposer();
};
getElement("new-chat").onclick = () => mode && openConversation(createId());
getElement("undo").onclick = () => {
  const conversation = deletedConversations.pop();
  storage.saveConversation(conversation);
  if (loadTurns().length === 0) openConversation(conversation.id);
  renderHistory();
  focusComposer();
};
getElement("open-settings").onclick = () => getElement("settings-dialog").showModal();
getElement("settings-dialog").onclose = focusComposer;
getElement("toggle-history").onclick = () => document.body.classList.toggle("history-open");
getElement("backdrop").onclick = () => document.body.classList.remove("history-open");
getElement("reconnect").onclick = connectToServer;
getElement("key-form").onsubmit = ({ target: form }) => {
  api.setApiKey(form.elements.key.value.trim());
  form.reset();
  connectToServer();
};
addEventListener("click", (event) => {
  // The second click of a double click would hit whichever button has replaced the first.
  const button = event.target.closest("button");
  if (!button || event.detail === 0) return; // 0 is the keyboard.
  const { x, y, timeStamp } = event;
  const isNear = lastClick && Math.hypot(x - lastClick.x, y - lastClick.y) < DOUBLE_CLICK_PIXELS;
  const isReplaced = isNear && button !== lastClick.button && timeStamp - lastClick.timeStamp < DOUBLE_CLICK_MS;
  lastClick = { button, x, y, timeStamp };
  if (event.detail < 2 && !isReplaced) return;
  event.preventDefault();
  event.stopPropagation();
  focusComposer();
}, { capture: true });
addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.isComposing || document.querySelector("dialog[open]")) return;
  if (!document.body.classList.contains("history-open")) event.target.closest(".editor")?.reset();
  document.body.classList.remove("history-open");
  focusComposer();
});
addEventListener("pagehide", finishReply);
addEventListener("storage", ({ key, newValue }) => {
  if (!mode) return;
  if (!key?.endsWith(conversationId)) return renderHistory();
  if (newValue === null) return openConversation(createId()); // Another tab deleted it.
  repairLastSave();
  renderPage();
});
connectToServer();
