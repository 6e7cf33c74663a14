// Conversations and settings in the browser's storage, which may be full or blocked.

const PREFIX = "keras-nanochat/v1/"; // has the format's version
const CONVERSATION_PREFIX = "conversation/"; // One key each, so tabs keep each other's chats.
const unsavedValues = new Map(); // What could not be stored lasts until the page closes.

export function readValue(area, key) {
  try {
    return JSON.parse(unsavedValues.get(key) ?? window[area].getItem(PREFIX + key));
  } catch {
    return null;
  }
}

/** Returns whether `value` was stored. Null removes the key. */
export function writeValue(area, key, value) {
  try {
    if (value === null) window[area].removeItem(PREFIX + key);
    else window[area].setItem(PREFIX + key, JSON.stringify(value));
    unsavedValues.delete(key);
    return true;
  } catch {
    unsavedValues.set(key, JSON.stringify(value));
    return false;
  }
}

/** Returns the text of each open editor of a conversation in this tab, by turn id. */
export function loadEdits(conversationId) {
  return readValue("sessionStorage", `edits/${conversationId}`) ?? {};
}

/** Stores an editor's text. Undefined removes it. */
export function saveEdit(conversationId, turnId, text) {
  writeValue("sessionStorage", `edits/${conversationId}`, { ...loadEdits(conversationId), [turnId]: text });
}

export function loadConversation(id) {
  const conversation = readValue("localStorage", CONVERSATION_PREFIX + id);
  conversation?.turns.forEach((turn, index) => (turn.id ??= `${id}-${index}`)); // Release 0.3 stored none.
  return conversation;
}

export function saveConversation(conversation) {
  return writeValue("localStorage", CONVERSATION_PREFIX + conversation.id, conversation);
}

export function deleteConversation(id) {
  writeValue("localStorage", CONVERSATION_PREFIX + id, null);
}

/** Returns the stored conversations of one mode, the most recent first. */
export function listConversations(mode) {
  try {
    const prefix = PREFIX + CONVERSATION_PREFIX;
    return Object.keys(localStorage)
      .filter((key) => key.startsWith(prefix))
      .map((key) => loadConversation(key.slice(prefix.length)))
      .filter((conversation) => conversation?.mode === mode)
      .sort((a, b) => b.updatedAt - a.updatedAt);
  } catch {
    return [];
  }
}
