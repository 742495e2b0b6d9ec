// @ts-check
// The Kinesis backend listens on every address and has no setting for it.
const { Server } = require("node:net");

const listenAnywhere = Server.prototype.listen;

/**
 * @this {import("node:net").Server}
 * @param {number} port
 * @param {unknown[]} options
 */
Server.prototype.listen = function (port, ...options) {
  const onListening = options.find((option) => option instanceof Function);
  return listenAnywhere.call(this, { port: Number(port), host: "127.0.0.1" }, onListening);
};
