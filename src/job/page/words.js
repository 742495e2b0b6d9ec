// Numbers as words, and text as elements. Nothing from the job is ever parsed as HTML.

export const NONE = "–";

/** @param {string} id */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** Leaves text that is unchanged alone, so that a selection lasts and a screen reader stays quiet.
 * @param {Element | null} element
 * @param {string} text */
export function setText(element, text) {
  if (element && element.textContent !== text) element.textContent = text;
}

/** Gives `parent` one child for each item, and keeps the children whose item is unchanged.
 * @template Item
 * @param {HTMLElement} parent
 * @param {Item[]} items
 * @param {(item: Item) => HTMLElement} make */
export function showAll(parent, items, make) {
  items.forEach((item, place) => {
    const shown = /** @type {HTMLElement | undefined} */ (parent.children[place]);
    const content = JSON.stringify(item);
    if (shown?.dataset.content === content) return;
    const made = make(item);
    made.dataset.content = content;
    if (shown) shown.replaceWith(made);
    else parent.append(made);
  });
  while (parent.children.length > items.length) parent.lastElementChild?.remove();
}

/** @param {string} tag
 * @param {string} text */
export function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

/** @param {number} count
 * @param {string} noun */
export function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

/** @param {number | null} millis */
export function span(millis) {
  if (millis === null) return NONE;
  const seconds = Math.max(0, Math.round(millis / 1000));
  if (seconds < 120) return `${seconds} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  if (seconds < 172_800) return `${Math.round(seconds / 3600)} h`;
  return `${Math.round(seconds / 86_400)} days`;
}

/** In UTC, and without the date if that is the date of `now`.
 * @param {number | null} time
 * @param {number} now */
export function clock(time, now) {
  const text = time === null ? null : new Date(time).toJSON();
  if (!text) return NONE;
  const [day, hour] = text.slice(0, -5).split("T");
  return new Date(now).toJSON().startsWith(day) ? `${hour} UTC` : `${day} ${hour} UTC`;
}

/** @param {string} text */
export function sentence(text) {
  return `${text.charAt(0).toUpperCase()}${text.slice(1)}.`;
}
