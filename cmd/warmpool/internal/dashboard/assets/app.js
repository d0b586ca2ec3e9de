// Signs in, fetches the view that the address names, and keeps it current.
// The service computes and escapes every view; nothing here builds markup.

const passItem = "warmpool.pass";
const patienceMS = 10_000;

/**
 * @template {HTMLElement} T
 * @param {string} id
 * @param {new () => T} type
 */
function element(id, type) {
  const found = document.getElementById(id);
  if (!(found instanceof type)) throw new Error(`the page has no #${id}`);
  return found;
}

const view = element("view", HTMLElement);
const door = element("door", HTMLElement);
const outage = element("outage", HTMLElement);
const keyField = element("key", HTMLInputElement);

/** Counts refreshes, so that a slow reply cannot overwrite a newer one. */
let turn = 0;
let timer = 0;
/** @type {{route: string, at: Date} | undefined} */
let shown;

/** Refusal is the service's answer that a key, link or pass is no good. */
class Refusal extends Error {}

/**
 * XMLHttpRequest parses a document without passing it through a string, which the content policy forbids.
 * @param {"GET" | "POST"} method
 * @param {string} path
 * @param {string} credential
 * @returns {Promise<XMLHttpRequest>}
 */
function call(method, path, credential) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open(method, `dashboard/${path}`);
    request.setRequestHeader("Authorization", `Bearer ${credential}`);
    request.timeout = patienceMS;
    request.onreadystatechange = () => {
      if (request.readyState !== XMLHttpRequest.HEADERS_RECEIVED) return;
      const type = request.getResponseHeader("Content-Type") ?? "";
      request.responseType = type.startsWith("text/html") ? "document" : "json";
    };
    request.onloadend = () => {
      if (request.status === 200) resolve(request);
      else if (request.status === 0) reject(new Error("The service does not answer."));
      else if (request.status < 500 && request.getResponseHeader("Warmpool-Reason")) reject(new Refusal(request.response.message));
      else reject(new Error(`The service answered with status ${request.status}.`));
    };
    request.send();
  });
}

/**
 * Makes old's children like next's, and keeps the nodes that it can, with their focus, selection and typing.
 * @param {Node} old
 * @param {Node} next
 */
function patchChildren(old, next) {
  const wanted = Array.from(next.childNodes);
  wanted.forEach((child, i) => {
    const there = old.childNodes[i];
    if (there) patch(there, child);
    else old.appendChild(child);
  });
  while (old.lastChild && old.childNodes.length > wanted.length) old.lastChild.remove();
}

/**
 * @param {ChildNode} old
 * @param {ChildNode} next
 */
function patch(old, next) {
  if (old.isEqualNode(next)) return;
  if (!(old instanceof Element && next instanceof Element) || old.tagName !== next.tagName || old.id !== next.id) {
    old.replaceWith(next);
    return;
  }
  // Rows must not move under someone who is about to choose one. The style sheet says when that is.
  if (old.hasAttribute("data-steady") && getComputedStyle(old).getPropertyValue("--held").trim() === "1") return;
  for (const name of new Set([...old.getAttributeNames(), ...next.getAttributeNames()])) {
    const value = next.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  patchChildren(old, next);
}

/**
 * @param {string} route
 * @param {Document} fresh
 */
function show(route, fresh) {
  const section = `#/${route.split(/[/?]/)[1]}`;
  fresh.querySelector(`nav a[href="${CSS.escape(section)}"]`)?.setAttribute("aria-current", "page");
  document.title = fresh.title;
  door.hidden = outage.hidden = true;
  if (shown?.route === route) {
    patchChildren(view, fresh.body);
  } else {
    const focused = document.activeElement?.id;
    view.replaceChildren(...Array.from(fresh.body.childNodes));
    if (shown) ((focused && document.getElementById(focused)) || view.querySelector("h1"))?.focus();
    scrollTo(0, 0);
  }
  shown = { route, at: new Date() };
}

/** @param {string} reason */
function showDoor(reason) {
  turn++;
  shown = undefined;
  view.replaceChildren();
  document.title = "Sign in · warmpool";
  element("refusal", HTMLElement).textContent = reason && `${reason}.`;
  outage.hidden = true;
  door.hidden = false;
  keyField.focus();
}

/** @param {unknown} error */
function showFailure(error) {
  if (error instanceof Refusal) {
    showDoor(error.message);
    return;
  }
  document.title = "No answer · warmpool";
  element("outage-cause", HTMLElement).textContent = error instanceof Error ? error.message : String(error);
  element("outage-age", HTMLElement).textContent = shown ? `What is below is from ${shown.at.toLocaleTimeString()}.` : "";
  outage.hidden = false;
}

/** @param {string} credential A key, or a link's ticket. */
async function signIn(credential) {
  // People paste a key with its quotes, or the name of its variable.
  const found = /(?:wp[a-z]|e2b)_[\w.-]+/.exec(credential)?.[0];
  if (!found) throw new Refusal("that is not a key: a key starts with e2b_");
  localStorage.setItem(passItem, (await call("POST", "pass", found)).response.pass);
}

async function refresh() {
  clearTimeout(timer);
  const mine = ++turn;
  const pass = localStorage.getItem(passItem);
  if (!pass) {
    if (door.hidden) showDoor("");
    return;
  }
  // A crafted address must not lead the request out of the views.
  const route = location.hash.startsWith("#/") && !/\/(\.|%2e)|\\/i.test(location.hash) ? location.hash.slice(1) : "/";
  try {
    const reply = await call("GET", `views${route}`, pass);
    if (mine !== turn) return;
    show(route, reply.response);
  } catch (error) {
    if (mine !== turn) return;
    showFailure(error);
    if (error instanceof Refusal) {
      if (localStorage.getItem(passItem) === pass) localStorage.removeItem(passItem);
      return;
    }
  }
  const seconds = Number(view.querySelector("main")?.dataset.refreshSeconds ?? 2);
  timer = setTimeout(refresh, 1000 * (document.hidden ? 30 : seconds));
}

async function arrive() {
  if (location.hash.startsWith("#ticket=")) {
    const ticket = location.hash;
    history.replaceState(null, "", "#/");
    try {
      await signIn(ticket);
    } catch (error) {
      showFailure(error);
    }
  }
  await refresh();
}

/** @param {string} lease */
async function download(lease) {
  const reply = await call("GET", `receipts/${encodeURIComponent(lease)}`, localStorage.getItem(passItem) ?? "");
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([`${JSON.stringify(reply.response)}\n`], { type: "application/json" }));
  link.download = `${lease}.receipt.json`;
  link.click();
  URL.revokeObjectURL(link.href);
}

document.addEventListener("submit", (event) => {
  event.preventDefault();
  const form = event.target;
  if (!(form instanceof HTMLFormElement)) return;
  if (form.id === "sign-in") {
    signIn(keyField.value).then(refresh, showFailure);
    form.reset();
    return;
  }
  const query = new URLSearchParams();
  new FormData(form).forEach((value, name) => value && query.set(name, String(value)));
  location.hash = `${form.dataset.route}?${query}`;
});

document.addEventListener("click", ({ target }) => {
  if (!(target instanceof HTMLElement)) return;
  if (target.dataset.receipt) download(target.dataset.receipt).catch(showFailure);
  if (target.hasAttribute("data-sign-out")) {
    localStorage.removeItem(passItem);
    showDoor("");
  }
});

addEventListener("hashchange", arrive);
// Another tab has signed in or out.
addEventListener("storage", refresh);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
arrive();
