// The settings dialog. Each field is stored when it changes, so tabs keep each other's changes.

import { readValue, writeValue } from "./storage.js";

const form = document.getElementById("settings");
const LENGTH_ERROR_CODES = ["context_length_exceeded", "request_too_large"];

function loadSettings() {
  return readValue("localStorage", "settings") ?? {};
}

function renderSettings() {
  const stored = loadSettings();
  for (const field of form.querySelectorAll("[name]")) {
    const value = stored[field.name] ?? field.defaultValue;
    if (field.value !== value) field.value = value; // An assignment moves the caret.
  }
  for (const output of form.querySelectorAll("output")) {
    output.value = output.nextElementSibling.value;
  }
}

/** Returns the `system` message, and the request's `sampling` parameters. */
export function readSettings() {
  const { system, ...numbers } = Object.fromEntries(new FormData(form));
  const entries = Object.entries(numbers).filter(([, value]) => value !== "");
  return { system, sampling: Object.fromEntries(entries.map(([name, value]) => [name, Number(value)])) };
}

/** Returns the message of a request's error, and names any setting that caused it. */
export function describeError({ message, param, code }, mode) {
  const field = form.elements.namedItem(param);
  if (field) return `${message} Change “${field.closest("label").firstChild.data.trim()}” in Settings.`;
  const { system } = readSettings();
  if (mode !== "chat" || !system.trim() || !LENGTH_ERROR_CODES.includes(code)) return message;
  return `${message} That includes the system message in Settings, of ${system.length.toLocaleString()} characters.`;
}

form.oninput = ({ target: field }) => {
  writeValue("localStorage", "settings", { ...loadSettings(), [field.name]: field.value });
  renderSettings();
};
form.onreset = () => {
  writeValue("localStorage", "settings", null);
  setTimeout(renderSettings); // The event precedes the reset.
};
addEventListener("storage", renderSettings);
renderSettings();
