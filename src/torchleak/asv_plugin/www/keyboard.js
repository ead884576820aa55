// asv's buttons, sortable headings and tree are elements that only a mouse can reach.
"use strict";

(function () {
  const CONTROLS = "a.btn:not([href]), th[data-sort], label.nav-header";
  let last;

  const nameOf = (control) => {
    return `${$(control).closest(".panel").children(".panel-heading").text()}/${control.textContent}`;
  };

  function describe(body) {
    for (const control of body.querySelectorAll(CONTROLS)) {
      control.tabIndex = 0;
      if (control.matches("a")) control.ariaPressed = control.matches(".active");
      if (control.matches("label")) control.role = "button";
      if (control.matches("th")) {
        control.ariaSort = control.matches(".asc") ? "ascending" : control.matches(".desc") ? "descending" : null;
      }
    }
    // asv builds its buttons anew after each choice, which drops the focus.
    if (last && !last.control.isConnected && document.activeElement === body) {
      [...$(`${CONTROLS}, button`).filter(":visible")].find((control) => last.fits(control))?.focus();
      last = null;
    }
  }

  torchleak.onChange("body", describe);

  $(document).on("keydown", `${CONTROLS}, button`, function (event) {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    const [name, isPlain] = [nameOf(this), this.matches("button")];
    last = { control: this, fits: (other) => (isPlain ? other.matches("button") : nameOf(other) === name) };
    this.click();
  });
})();
