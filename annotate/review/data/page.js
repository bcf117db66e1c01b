// Input handling that viser lacks. This runs once in each tab, before viser's own listeners.
if (!window.isReviewScriptLoaded) {
  window.isReviewScriptLoaded = true;

  const NON_REPEATING_KEY = /^[yxubgor \d]$/i;
  const VERDICT_KEY = /^[yx]$/i;
  const MIN_VERDICT_INTERVAL_MS = 400;
  const VERDICT_BUTTON_LABEL = /^(Accept|Reject)/;
  const CONNECTION_POLL_MS = 1000;

  const addCapturingListener = (type, listener) => addEventListener(type, listener, true);
  const blurActiveElement = () => document.activeElement?.blur();
  const cancelEvent = (event) => {
    event.preventDefault();
    event.stopImmediatePropagation();
  };

  // A busy tab sends queued keys late, so the server cannot tell that they were pressed together.
  let lastVerdictTimeMs = -Infinity;
  addCapturingListener("keydown", (event) => {
    if (event.target.matches("input, textarea")) {
      // Hotkeys are disabled while a field has the focus. The field handles this key first.
      if (event.key === "Enter" || event.key === "Escape") setTimeout(blurActiveElement);
    } else if (event.repeat && (NON_REPEATING_KEY.test(event.key) || event.key === "Enter")) {
      cancelEvent(event);
    } else if (VERDICT_KEY.test(event.key)) {
      if (event.timeStamp - lastVerdictTimeMs < MIN_VERDICT_INTERVAL_MS) cancelEvent(event);
      lastVerdictTimeMs = event.timeStamp;
    } else if (event.key === " ") {
      blurActiveElement(); // A focused button would be activated too.
    }
  });

  addCapturingListener("click", (event) => {
    const button = event.target.closest("button");
    const isPointerClick = event.detail > 0;
    if (event.detail > 1 && VERDICT_BUTTON_LABEL.test(button?.textContent)) cancelEvent(event);
    if (event.target.closest("[role=option]") || (button && isPointerClick)) {
      setTimeout(blurActiveElement);
    }
  });

  addCapturingListener("focusin", ({ target }) => target.matches("input") && target.select());

  // The timeline may be redrawn between the press and the release, which would lose a click.
  addCapturingListener("pointerdown", ({ target }) => {
    const frame = target.closest("#timeline [data-frame]")?.dataset.frame;
    if (frame === undefined) return;
    const label = [...document.querySelectorAll("label")].find((e) => e.textContent === "Frame");
    // React ignores a value that is assigned through the element's own setter.
    Reflect.set(HTMLInputElement.prototype, "value", frame, label.control);
    label.control.dispatchEvent(new Event("input", { bubbles: true }));
    blurActiveElement();
  });

  const notice = document.body.appendChild(document.createElement("div"));
  notice.id = "disconnected";
  notice.role = "alert";
  notice.textContent =
    "This tab is not connected to a review. If polarrig review was restarted, open the new " +
    "address that it printed. Your decisions are saved.";
  notice.style.cssText = `display: none; place-content: center; position: fixed; inset: 0;
    z-index: 10000; padding: 0 25%; background: #1a1b1ef2; color: #fff; font: 20px/1.5 system-ui`;

  // viser disables pointer events in its panels while it is disconnected, and empties them when a
  // restarted server refuses it. Two polls must agree, because the panels also mount late.
  let disconnectedPollCount = 0;
  setInterval(() => {
    const panel = document.querySelector("#status, #cameras");
    const isConnected = panel && getComputedStyle(panel).pointerEvents !== "none";
    disconnectedPollCount = isConnected ? 0 : disconnectedPollCount + 1;
    notice.style.display = disconnectedPollCount > 1 ? "grid" : "none";
  }, CONNECTION_POLL_MS);
}
