// @ts-check
// The Kinesis backend listens on every address and has no setting for it.
const { Server } = require("node:net");

const listenAnywhere = Server.prototype.listen;

/**
 * @this {import("node:net").Server}
 * @param {unknown[]} args The port comes first.
 * @returns {import("node:net").Server}
 */
Server.prototype.listen = function (...args) {
  const onListening = args.find((argument) => argument instanceof Function);
  return Reflect.apply(listenAnywhere, this, [{ port: Number(args[0]), host: "127.0.0.1" }, onListening]);
};
