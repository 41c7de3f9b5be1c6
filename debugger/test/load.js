"use strict";

const fs = require("fs");
const path = require("path");
const vm = require("vm");

/**
 * Loads ibbus.js as WinDbg does: with `host` as its only global, and no BigInt.
 * @param {object} host
 * @returns {object} the script's global object
 */
exports.load = function (host) {
    const filename = path.join(__dirname, "..", "ibbus.js");
    const context = vm.createContext({ host, BigInt: undefined });
    vm.runInContext(fs.readFileSync(filename, "utf8"), context, { filename });
    return context;
};
