// The page's state and event handlers. A conversation is a list of turns: a prompt and its reply.

import * as api from "./api.js";
import * as storage from "./storage.js";
import * as view from "./view.js";

const SCROLL_MARGIN = 60; // pixels from the end, within which the page follows a reply
const getElement = (id) => document.getElementById(id);
const settingsForm = getElement("settings");
const promptInput = getElement("prompt");

let mode; // "chat", or "completion" for a base model
let conversation;
let controller = null; // aborts the running request

function createConversation() {
  return { id: crypto.getRandomValues(new Uint32Array(2)).join("-"), mode, turns: [] };
}

function rememberCurrentId() {
  // A reload restores this tab's conversation, and a new tab opens the latest one.
  storage.writeValue("sessionStorage", `current/${mode}`, conversation.id);
}

function saveConversation(target) {
  if (target.isDeleted) return;
  target.updatedAt = Date.now();
  const message = "The browser's storage is full or blocked, so this chat will not be kept.";
  view.showMessage(getElement("notice"), storage.saveConversation(target) ? null : message);
}

function openConversation(target) {
  controller?.abort();
  conversation = target;
  rememberCurrentId();
  document.body.classList.remove("history-open");
  renderPage();
}

function renderControls() {
  document.body.classList.toggle("busy", controller !== null);
  getElement("turns").ariaBusy = controller !== null;
  getElement("stop").hidden = controller === null;
  getElement("send").hidden = controller !== null;
  getElement("send").disabled = !conversation || !promptInput.value.trim();
}

function renderHistory() {
  const items = storage.listConversations(mode).map((item) => {
    const isCurrent = item.id === conversation.id;
    const openItem = () => openConversation(isCurrent ? conversation : item);
    const deleteItem = () => {
      storage.deleteConversation(item.id);
      if (!isCurrent) return renderHistory();
      conversation.isDeleted = true;
      openConversation(createConversation());
    };
    return view.buildHistoryItem(item, isCurrent, openItem, deleteItem);
  });
  getElement("history").replaceChildren(...items);
}

function renderPage() {
  const { turns } = conversation;
  const elements = turns.map((turn, index) => {
    const canRegenerate = mode === "completion" || index === turns.length - 1;
    return view.buildTurn(turn, canRegenerate, (prompt) => generateReply(prompt, index));
  });
  getElement("turns").replaceChildren(...elements);
  getElement("welcome").hidden = turns.length > 0;
  getElement("scroller").scrollTop = getElement("scroller").scrollHeight;
  renderHistory();
  renderControls();
}

function buildRequest(prompt, earlierTurns) {
  const { system, ...numbers } = Object.fromEntries(new FormData(settingsForm));
  const entries = Object.entries(numbers).filter(([, value]) => value !== "");
  const sampling = Object.fromEntries(entries.map(([name, value]) => [name, Number(value)]));
  if (mode === "completion") return ["v1/completions", { ...sampling, prompt }];
  const messages = system.trim() ? [{ role: "system", content: system }] : [];
  for (const turn of earlierTurns.filter((turn) => turn.reply)) {
    messages.push({ role: "user", content: turn.prompt }, { role: "assistant", content: turn.reply });
  }
  messages.push({ role: "user", content: prompt });
  return ["v1/chat/completions", { ...sampling, messages, truncation: "auto" }];
}

/** Generates turn `index`. In a chat, that discards the later turns, which depended on it. */
async function generateReply(prompt, index = conversation.turns.length) {
  if (controller) return;
  const target = conversation;
  const turn = { prompt, reply: "", finishReason: "aborted" }; // as a reload would leave it
  target.turns.splice(index, mode === "chat" ? Infinity : 1, turn);
  const { signal } = (controller = new AbortController());
  saveConversation(target);
  renderPage();
  const element = getElement("turns").children[index];
  const scroller = getElement("scroller");
  element.classList.add("streaming");
  element.scrollIntoView({ block: "nearest" });
  try {
    const request = buildRequest(prompt, target.turns.slice(0, index));
    for await (const chunk of api.streamCompletion(...request, signal)) {
      const distance = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
      turn.reply += chunk.text;
      turn.finishReason = chunk.finishReason ?? turn.finishReason;
      turn.tokenCount = chunk.usage?.completion_tokens;
      turn.droppedCount = chunk.droppedCount;
      view.updateTurn(element, turn);
      if (distance < SCROLL_MARGIN) scroller.scrollTop = scroller.scrollHeight;
    }
  } catch (error) {
    if (!signal.aborted) Object.assign(turn, { error: error.message, finishReason: null });
    if (error.status === 401) requestApiKey();
  }
  controller = null;
  element.classList.remove("streaming");
  view.updateTurn(element, turn);
  saveConversation(target);
  renderHistory();
  renderControls();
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
    view.showMessage(getElement("notice"), error.message);
    if (error.status === 401) requestApiKey();
    return;
  }
  mode = document.body.dataset.mode = model.is_chat_model ? "chat" : "completion";
  document.title = getElement("model-name").textContent = model.id;
  const modelType = model.is_chat_model ? "Chat model" : "Base model";
  const contextLength = model.context_length.toLocaleString();
  getElement("model-details").textContent = `${modelType} · ${contextLength}-token context`;
  promptInput.placeholder = model.is_chat_model ? "Message" : "Text to continue";
  view.showMessage(getElement("notice"), null);
  const id = storage.readValue("sessionStorage", `current/${mode}`);
  const stored = id ? storage.loadConversation(id) : storage.listConversations(mode)[0];
  openConversation(stored ?? createConversation());
}

function applySettings() {
  for (const output of settingsForm.querySelectorAll("output")) {
    output.value = output.nextElementSibling.value;
  }
  storage.writeValue("localStorage", "settings", Object.fromEntries(new FormData(settingsForm)));
}

for (const [name, value] of Object.entries(storage.readValue("localStorage", "settings") ?? {})) {
  settingsForm.elements[name].value = value;
}
applySettings();
settingsForm.oninput = applySettings;
settingsForm.onreset = () => setTimeout(applySettings); // The event precedes the reset.

view.initializeTextarea(promptInput);
promptInput.addEventListener("input", renderControls);
getElement("composer").onsubmit = (event) => {
  event.preventDefault();
  const prompt = promptInput.value;
  if (controller || !conversation || !prompt.trim()) return;
  promptInput.value = "";
  view.resizeTextarea(promptInput);
  generateReply(mode === "chat" ? prompt.trim() : prompt);
};
for (const example of getElement("examples").children) {
  example.onclick = () => generateReply(example.textContent);
}
getElement("stop").onclick = () => controller?.abort();
getElement("new-chat").onclick = () => {
  if (mode) openConversation(createConversation());
  promptInput.focus();
};
getElement("open-settings").onclick = () => getElement("settings-dialog").showModal();
getElement("toggle-history").onclick = () => document.body.classList.toggle("history-open");
getElement("backdrop").onclick = () => document.body.classList.remove("history-open");
getElement("key-form").onsubmit = ({ target: form }) => {
  api.setApiKey(form.elements.key.value.trim());
  form.reset();
  connectToServer();
};
addEventListener("pagehide", () => controller && saveConversation(conversation));
addEventListener("storage", ({ key }) => {
  // Another tab changed something. Without this, the next save here would overwrite its turns.
  if (!conversation || controller) return;
  if (!key?.endsWith(conversation.id)) return renderHistory();
  openConversation(storage.loadConversation(conversation.id) ?? createConversation());
});
connectToServer();
