// Runs one command of ibbus.js against captured memory, with a stand-in for WinDbg's `host` object.
// Usage: node windbg.js CAPTURE_FOLDER COMMAND [ARGUMENT]
//
// The folder has `dump.json` (the PDB's types and symbols, and the captured ranges) and `memory`.
// The stand-in offers only documented members, and knows no name that the PDB lacks.

"use strict";

const fs = require("fs");
const path = require("path");
const { load } = require("./load");

const [folder, command, argument] = process.argv.slice(2);
const dump = JSON.parse(fs.readFileSync(path.join(folder, "dump.json"), "utf8"));
const memory = fs.readFileSync(path.join(folder, "memory"));

/** As in WinDbg, a value that a double cannot hold throws when used as a number. */
class Int64 {
    /** @param {number} low @param {number} high */
    constructor(low, high) {
        this.bits = (BigInt(high) << BigInt(32)) | BigInt(low);
    }

    /** @param {number|string} value @returns {Int64} */
    static of(value) {
        return new Int64(value, 0);
    }

    getLowPart() {
        return Number(BigInt.asUintN(32, this.bits));
    }

    getHighPart() {
        return Number(this.bits >> BigInt(32));
    }

    valueOf() {
        if (!Number.isSafeInteger(Number(this.bits))) {
            throw new Error("64 bit value loses precision on conversion to number");
        }
        return Number(this.bits);
    }
}

/** @param {number} index into the PDB's types @returns {object} a type object */
function typeObject(index) {
    const type = dump.types[index];
    const field = ({ offset, value, type: inner }) => ({
        offset: offset === undefined ? undefined : Int64.of(offset),
        value,
        get type() {
            return typeObject(inner);
        },
    });
    return {
        name: type.name,
        size: Int64.of(type.size),
        fields: Object.fromEntries(Object.entries(type.fields || {}).map(([name, it]) => [name, field(it)])),
        get baseType() {
            return typeObject(type.element);
        },
    };
}

/** @param {Int64} address @param {number} count @param {number} size @returns {number[]} */
function readMemoryValues(address, count, size) {
    const start = Number(address);
    const range = dump.ranges.find((it) => it.start <= start && start + count * size <= it.end);
    if (!range) {
        throw new Error("Unable to read target memory");
    }
    const offset = range.offset + start - range.start;
    return Array.from({ length: count }, (_, at) => memory.readUIntLE(offset + at * size, size));
}

/** @param {object} table @param {function(number): *} make @returns {function(string, string): *} */
const lookUp = (table, make) => (module, name) => (module === "ibbus" && name in table ? make(table[name]) : null);

const commands = new Map();
const host = {
    Int64,
    apiVersionSupport: class {},
    functionAlias: class {
        constructor(action, name) {
            commands.set(name, action);
        }
    },
    diagnostics: { debugLog: (text) => process.stdout.write(text) },
    memory: { readMemoryValues },
    getModuleType: lookUp(dump.typeNames, typeObject),
    getModuleSymbolAddress: lookUp(dump.symbols, Int64.of),
};

load(host).initializeScript();
commands.get(command)(/^\d/.test(argument) ? Int64.of(argument) : argument);
