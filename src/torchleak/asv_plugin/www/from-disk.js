// A page opened from disk may load scripts but not JSON: answer asv's requests from bundle.js.
"use strict";

if (location.protocol === "file:") {
  const bundle = $.Deferred();
  const script = Object.assign(document.createElement("script"), { src: "bundle.js" });
  script.onload = bundle.resolve;
  document.head.append(script);

  $.ajaxTransport("json", (request) => ({
    send(headers, complete) {
      bundle.then(() => {
        const text = window.asvFiles[decodeURIComponent(request.url.split("?")[0])];
        complete(text === undefined ? 404 : 200, "", { text });
      });
    },
    abort() {},
  }));
}
