#include "serve/chat_page.h"

namespace kiln::serve {

std::string_view chat_page() {
  return R"html(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>kiln</title>
<link rel="icon" href="data:,">
<style>
  :root { color-scheme: light dark; font: 16px/1.45 system-ui, sans-serif; }
  body { display: flex; flex-direction: column; gap: .7rem; box-sizing: border-box;
         height: 100dvh; max-width: 76rem; margin: auto; padding: 1rem; }
  header, form { display: flex; flex-wrap: wrap; gap: .7rem; align-items: center; }
  h1 { margin: 0; font-size: 1.2rem; }
  input, select, textarea, button { font: inherit; padding: .3rem .5rem; }
  #system, #message { flex: 1; min-width: 12rem; }
  #temperature { width: 5.5rem; }
  main { display: flex; flex: 1; gap: 1rem; min-height: 0; }
  section { display: flex; flex: 1; flex-direction: column; gap: .5rem; min-width: 0; }
  [hidden] { display: none; }
  .log { flex: 1; overflow-y: auto; }
  .log > div { margin-bottom: .5rem; padding: .5rem .7rem; border-radius: .4rem;
               white-space: pre-wrap; overflow-wrap: anywhere; }
  .log > div:empty { display: none; }
  .user { background: #8882; }
  .reasoning, .note { color: GrayText; font-size: .9rem; }
  .error, #problem { color: #d33; }
</style>
<header>
  <h1>kiln</h1>
  <input id="system" placeholder="System prompt" aria-label="System prompt">
  <label>Temperature <input id="temperature" type="number" min="0" step="0.1" placeholder="model's"></label>
  <label id="comparing" hidden><input id="compare" type="checkbox"> Side by side</label>
  <input id="key" type="password" placeholder="API key" aria-label="API key" hidden>
  <button id="clear">New chat</button>
</header>
<div id="problem" role="alert"></div>
<main>
  <section><select aria-label="Model"></select><div class="log" role="log"></div></section>
  <section hidden><select aria-label="Second model"></select><div class="log" role="log"></div></section>
</main>
<form>
  <textarea id="message" rows="2" placeholder="Message" aria-label="Message" autofocus></textarea>
  <button id="send">Send</button>
</form>
<script type="module">
const byId = (id) => document.getElementById(id);
const form = document.querySelector("form");
// Each pane has its own chat, since its model must see its own earlier answers.
const panes = [...document.querySelectorAll("section")].map((section) => (
  {section, model: section.querySelector("select"), log: section.querySelector(".log"), messages: []}));
// The salt gives this page its own part of the server's prefix cache.
const salt = crypto.getRandomValues(new Uint32Array(4)).join();
let running = null;

async function call(route, body, signal) {
  const headers = {"Content-Type": "application/json", Authorization: `Bearer ${byId("key").value}`};
  const response = await fetch(route, {method: body ? "POST" : "GET", headers, body, signal});
  if (response.status === 401) byId("key").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let held = ""; ;) {
    const {done, value} = await reader.read();
    if (done) throw new Error("the answer was cut short");
    const whole = (held + value).split("\n\n");
    held = whole.pop();
    for (const data of whole.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
}

// All text enters the page through append(), which never reads it as HTML.
function addBox(pane, className, text = "") {
  const box = Object.assign(document.createElement("div"), {className});
  box.append(text);
  pane.log.append(box);
  pane.log.scrollTop = pane.log.scrollHeight;
  return box;
}

async function answer(pane, text, signal) {
  const question = {role: "user", content: text};
  const system = byId("system").value ? [{role: "system", content: byId("system").value}] : [];
  const request = {
    model: pane.model.value, messages: [...system, ...pane.messages, question], stream: true,
    temperature: byId("temperature").value === "" ? null : byId("temperature").valueAsNumber,
    cache_salt: salt};
  const {log, messages} = pane;
  addBox(pane, "user", text);
  const [reasoning, content] = [addBox(pane, "reasoning"), addBox(pane, "assistant")];
  try {
    for await (const event of events(await call("v1/chat/completions", JSON.stringify(request), signal))) {
      if (event.error) throw new Error(event.error.message);
      const [{delta, finish_reason}] = event.choices;
      const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
      if (delta.reasoning_content) reasoning.append(delta.reasoning_content);
      if (delta.content) content.append(delta.content);
      if (finish_reason === "length") addBox(pane, "note", "The context is full.");
      if (follows) log.scrollTop = log.scrollHeight;
    }
  } catch (error) {
    if (!signal.aborted) addBox(pane, "error", error.message);
  }
  if (content.textContent) messages.push(question, {role: "assistant", content: content.textContent});
}

function startAgain() {
  running?.abort();
  panes[1].section.hidden = !byId("compare").checked;
  for (const pane of panes) {
    pane.messages = [];
    pane.log.replaceChildren();
  }
}

async function listModels() {
  try {
    const names = (await (await call("v1/models")).json()).data.map((model) => model.id);
    panes.forEach((pane, i) => {
      pane.model.replaceChildren(...names.map((name) => new Option(name, name)));
      pane.model.selectedIndex = Math.min(i, names.length - 1);
    });
    byId("comparing").hidden = names.length < 2;
    byId("compare").checked = names.length > 1;
    byId("problem").textContent = "";
    startAgain();
  } catch (error) {
    byId("problem").textContent = error.message;
  }
}

form.onsubmit = async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  const text = byId("message").value;
  if (!text.trim()) return;
  byId("message").value = "";
  byId("send").textContent = "Stop";
  running = new AbortController();
  await Promise.all(panes.filter((pane) => !pane.section.hidden).map((pane) => answer(pane, text, running.signal)));
  running = null;
  byId("send").textContent = "Send";
};
byId("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) form.requestSubmit();
};
byId("clear").onclick = byId("compare").onchange = startAgain;
byId("key").onchange = listModels;
listModels();
</script>
)html";
}

}  // namespace kiln::serve
