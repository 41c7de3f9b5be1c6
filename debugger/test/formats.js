// The kinds of trace argument that a capture may not happen to have, against what Rust prints.

"use strict";

const assert = require("assert");
const vm = require("vm");
const { load } = require("./load");

const script = load({});
const Wide = vm.runInContext("Wide", script);
const [UNSIGNED, SIGNED, CUSTOM, WIDE] = [1, 2, 4, 5];

function word(value) {
    const bits = BigInt.asUintN(64, BigInt(value));
    return new Wide([Number(BigInt.asUintN(32, bits)), Number(bits >> BigInt(32))]);
}

for (const [kind, words, placeholder, expected] of [
    [UNSIGNED, [-1], "", "18446744073709551615"],
    [UNSIGNED, [0], "", "0"],
    [UNSIGNED, [255], "#X", "0xFF"],
    [UNSIGNED, [7], "#018x", "0x0000000000000007"],
    [UNSIGNED, [5], "#6x", "   0x5"],
    [SIGNED, ["-9223372036854775808", 64], "", "-9223372036854775808"],
    [SIGNED, [-2, 32], "#x", "0xfffffffe"],
    [SIGNED, [-1, 8], "x", "ff"],
    [SIGNED, [-42, 16], "05", "-0042"],
    [SIGNED, [-42, 64], "5", "  -42"],
    [WIDE, [-2, -1], "#x", "0xfffffffffffffffffffffffffffffffe"],
    [WIDE, [-1, -1], "", "340282366920938463463374607431768211455"],
    [CUSTOM, [3, 0], "", "<0x3>"],
]) {
    const parts = /(#?)(0?)(\d*)([xX]?)/.exec(placeholder).slice(1);
    assert.strictEqual(script.formatArgument(kind, words.map(word), parts), expected);
}

// A kernel address is beyond what a double holds.
assert.strictEqual(word("0xffffa00100000004").plus(-8).hex(), "0xffffa000fffffffc");
assert.strictEqual(word("0xffffa000fffffffc").plus(8).hex(), "0xffffa00100000004");
