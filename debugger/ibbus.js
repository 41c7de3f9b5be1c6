// WinDbg commands for ibbus.sys: !ibobjects, !ibtrace, !ibleaks and !ibbudget.
// Load with `.scriptload ibbus.js`. They only read memory, so they work on a kernel crash dump.
// All offsets come from the PDB, so one script serves the release and the checked driver.

"use strict";

const MODULE = "ibbus";
const TWO_32 = 0x100000000;

/** An unsigned number of any width. WinDbg's engine has no BigInt. */
class Wide {
    /** @param {number[]} limbs 32 bits each, lowest first */
    constructor(limbs) {
        this.limbs = limbs;
    }

    /** @param {number} offset @returns {Wide} the 64-bit sum */
    plus(offset) {
        const low = this.limbs[0] + offset;
        return new Wide([low >>> 0, (this.limbs[1] + Math.floor(low / TWO_32)) >>> 0]);
    }

    /** @returns {number} the value, which is exact below 2^53 */
    number() {
        return this.limbs.reduceRight((high, limb) => high * TWO_32 + limb, 0);
    }

    /** @param {number} radix @returns {string} */
    digits(radix) {
        const rest = this.limbs.slice();
        let text = "";
        do {
            let carry = 0;
            for (let at = rest.length - 1; at >= 0; at--) {
                const part = carry * TWO_32 + rest[at];
                rest[at] = Math.floor(part / radix);
                carry = part % radix;
            }
            text = carry.toString(radix) + text;
        } while (rest.some((limb) => limb !== 0));
        return text;
    }

    /** @returns {string} */
    hex() {
        return "0x" + this.digits(16);
    }
}

/** @param {*} value a number or a host.Int64 @returns {Wide} */
function fromHost(value) {
    return typeof value === "number"
        ? new Wide([0, 0]).plus(value)
        : new Wide([value.getLowPart() >>> 0, value.getHighPart() >>> 0]);
}

/** @param {Wide} address @param {number} count @param {number} size @returns {number[]} */
function read(address, count, size) {
    try {
        const start = new host.Int64(address.limbs[0], address.limbs[1]);
        const values = count === 0 ? [] : host.memory.readMemoryValues(start, count, size);
        return Array.from({ length: count }, (_, at) => Number(values[at]));
    } catch (error) {
        throw new Error(`cannot read ${address.hex()}; a minidump lacks the driver's memory`);
    }
}

/** @param {Wide} address @param {number} length @returns {string} */
function readText(address, length) {
    const bytes = read(address, Math.min(length, 1024), 1);
    try {
        return decodeURIComponent(bytes.map((byte) => "%" + (256 + byte).toString(16).slice(1)).join(""));
    } catch (notUtf8) {
        return String.fromCharCode(...bytes);
    }
}

/** A type from the PDB. Asking the debugger is slow, so each answer is kept. */
class Layout {
    /** @param {*} type the debugger's type object */
    constructor(type) {
        this.type = type;
        this.size = Number(type.size);
        this.known = new Map();
    }

    /** @param {string} name @returns {Layout} */
    static named(name) {
        const type = host.getModuleType(MODULE, name);
        if (!type) {
            throw new Error(`no type ${name}; check that ${MODULE}.pdb is loaded`);
        }
        return new Layout(type);
    }

    /** @param {string} name @returns {boolean} */
    has(name) {
        return this.type.fields[name] !== undefined;
    }

    /** @param {string} name @returns {{offset: number, layout: Layout}} */
    field(name) {
        if (!this.known.has(name)) {
            if (!this.has(name)) {
                throw new Error(`${this.type.name} has no field ${name}; use this driver's own script`);
            }
            const field = this.type.fields[name];
            this.known.set(name, { offset: Number(field.offset), layout: new Layout(field.type) });
        }
        return this.known.get(name);
    }
}

/** A typed place in the target's memory. Cells and atomics read as the number inside them. */
class Place {
    /** @param {Wide} address @param {Layout} layout */
    constructor(address, layout) {
        this.address = address;
        this.layout = layout;
    }

    /** @param {string} symbol @returns {Wide} */
    static addressOf(symbol) {
        const address = host.getModuleSymbolAddress(MODULE, symbol);
        if (!address) {
            throw new Error(`no symbol ${symbol}; check that ${MODULE}.pdb is loaded`);
        }
        return fromHost(address);
    }

    /** @param {string} symbol @param {string} type @returns {Place} */
    static global(symbol, type) {
        return new Place(Place.addressOf(symbol), Layout.named(type));
    }

    /** @param {string} path field names, with dots between them @returns {Place} */
    at(path) {
        return path.split(".").reduce((place, name) => {
            const { offset, layout } = place.layout.field(name);
            return new Place(place.address.plus(offset), layout);
        }, this);
    }

    /** @returns {Place[]} the elements of an array */
    elements() {
        const layout = this.layout.element || (this.layout.element = new Layout(this.layout.type.baseType));
        const place = (_, index) => new Place(this.address.plus(index * layout.size), layout);
        return Array.from({ length: this.layout.size / layout.size }, place);
    }

    /** @returns {Wide[]} all of it, as 64-bit words */
    words() {
        const limbs = read(this.address, this.layout.size / 4, 4);
        return Array.from({ length: limbs.length / 2 }, (_, at) => new Wide(limbs.slice(2 * at, 2 * at + 2)));
    }

    /** @returns {Wide} the first word */
    word() {
        return new Wide(read(this.address, 2, 4));
    }

    /** @returns {number} */
    number() {
        return this.layout.size === 8 ? this.word().number() : read(this.address, 1, this.layout.size)[0];
    }

    /** @returns {string} the text of an address and a length */
    text() {
        const [address, length] = this.words();
        return readText(address, length.number());
    }
}

/**
 * The addresses of the values on a quick list. A crash can leave one broken, so this trusts
 * neither its count nor its links.
 * @param {Place} list a RawList
 * @returns {Iterable<Wide>}
 */
function* values(list) {
    const end = list.at("end");
    const offset = list.at("item_offset").number();
    const seen = new Set([end.address.hex()]);
    let item = end.at("p_next").word();
    while (item.number() !== 0 && !seen.has(item.hex())) {
        seen.add(item.hex());
        yield item.plus(-offset);
        item = new Place(item, end.layout).at("p_next").word();
    }
    if (seen.size - 1 !== list.at("count").number()) {
        print(`(the list at ${list.address.hex()} is being changed, or is damaged)`);
    }
}

/** @param {string} line */
function print(line) {
    host.diagnostics.debugLog(line + "\n");
}

/** @param {Array<string|number>} cells @param {number[]} widths negative to align left */
function printRow(cells, widths) {
    const pad = (cell, width = 0) => (width < 0 ? `${cell}`.padEnd(-width) : `${cell}`.padStart(width));
    print(cells.map((cell, at) => pad(cell, widths[at])).join("  "));
}

/** The memory tracker. */
class Tracker {
    constructor() {
        const address = new Wide(read(Place.addressOf("gp_mem_tracker"), 2, 4));
        this.place = new Place(address, Layout.named("complib_kmode::mem::tracker::MemTracker"));
        this.checked = this.place.layout.has("blocks");
        this.sites = this.place.at("sites.__0").elements();
        this.holderSites = this.checked ? this.place.at("holder_sites.__0").elements() : [];
    }

    /** @param {Place} site @returns {string} */
    static source(site) {
        const file = site.at("file").word();
        return file.number() === 0
            ? "(other):0"
            : `${readText(file, site.at("file_len").number())}:${site.at("line").number()}`;
    }

    /** Adds the references of one Arc to `totals`. @param {Place} holders @param {Map<string, number>} totals */
    addHolders(holders, totals) {
        for (const { limbs: [count, site] } of holders.at("slots").words()) {
            if (count !== 0) {
                const source = Tracker.source(this.holderSites[site]);
                totals.set(source, (totals.get(source) || 0) + count);
            }
        }
    }

    /** @returns {Iterable<{address: Wide, site: number, holders: ?Place}>} every block of a checked driver */
    *blocks() {
        const header = Layout.named("complib_kmode::mem::checked::MallocHdr");
        const holders = Layout.named("complib_kmode::mem::holders::recorded::Holders");
        for (const address of values(this.place.at("blocks.data.value.alloc_map.list"))) {
            const block = new Place(address, header);
            const held = block.at("p_holders").word();
            yield {
                address: block.at("p_mem").word(),
                site: block.at("header").word().limbs[0] % this.sites.length,
                holders: held.number() === 0 ? null : new Place(held, holders),
            };
        }
    }
}

/** @param {Map<string, number>} totals @param {string} indent */
function printHolders(totals, indent) {
    totals.forEach((count, source) => print(`${indent}${count} references held from ${source}`));
}

/**
 * !ibleaks ["Tag"]: live allocations by source line, largest first. A checked driver adds who
 * holds them and, given a tag, each block's address.
 * @param {string} [onlyTag]
 */
function ibleaks(onlyTag) {
    const tracker = new Tracker();
    const groups = new Map();
    const groupOfSite = tracker.sites.map((site) => {
        // Blocks are in the top 26 bits, and bytes below them.
        const [low, high] = site.at("live").word().limbs;
        if (high >>> 6 === 0) {
            return null;
        }
        const tag = readText(site.at("key").address.plus(4), 4);
        const source = Tracker.source(site);
        const group = groups.get(tag + source) || { tag, source, blocks: 0, bytes: 0, holders: new Map(), at: [] };
        group.blocks += high >>> 6;
        group.bytes += (high & 0x3f) * TWO_32 + low;
        groups.set(tag + source, group);
        return group;
    });
    for (const { address, site, holders } of tracker.checked ? tracker.blocks() : []) {
        const group = groupOfSite[site];
        if (group && holders) {
            tracker.addHolders(holders, group.holders);
        }
        if (group && group.tag === onlyTag) {
            group.at.push(address);
        }
    }
    const widths = [-4, 8, 12];
    printRow(["Tag", "Blocks", "Bytes", "Allocated at"], widths);
    const shown = Array.from(groups.values()).filter(({ tag }) => onlyTag === undefined || tag === onlyTag);
    for (const group of shown.sort((a, b) => b.bytes - a.bytes)) {
        printRow([group.tag, group.blocks, group.bytes, group.source], widths);
        printHolders(group.holders, "      ");
        group.at.forEach((address) => print(`      block at ${address.hex()}`));
    }
}

/**
 * !ibobjects [address]: the tree of every instance, or of one object. Given an address, a checked
 * driver adds who holds each object.
 * @param {*} [start]
 */
function ibobjects(start) {
    const [FILLED, CLOSED, GUARD] = [1, 2, 8];
    const object = Layout.named("access_layer::object::Object");
    const counts = Layout.named("complib_kmode::mem::arc::Counts");
    const list = Layout.named("complib_kmode::list::raw::RawList");
    const types = Layout.named("iba::verbs::object::ObjectType").type.fields;
    const typeName = (type) => Object.getOwnPropertyNames(types).find((name) => Number(types[name].value) === type);
    const tracker = new Tracker();
    const widths = [-18, -18, 5, 5, -8];
    const seen = new Set();

    /** @param {Wide} address @param {string} indent */
    function show(address, indent) {
        if (seen.has(address.hex())) {
            return;
        }
        seen.add(address.hex());
        const [place, arc] = [new Place(address, object), new Place(address.plus(-counts.size), counts)];
        const [handle, body] = [place.at("handle").word(), place.at("body.state").number()];
        const state = !(body & CLOSED) ? (body & FILLED ? "usable" : "creating") : body & FILLED ? "ending" : "ended";
        const type = indent + (typeName(handle.limbs[0] >>> 24) || "?");
        const references = arc.at("strong").number();
        printRow([address.hex(), handle.hex(), references, Math.floor(body / GUARD), state, type], widths);
        if (start !== undefined && tracker.checked) {
            const totals = new Map();
            tracker.addHolders(arc.at("holders"), totals);
            printHolders(totals, "    ");
        }
        const children = place.at("links.data.value.children").word();
        for (const child of children.number() === 0 ? [] : values(new Place(children, list))) {
            show(child, indent + "  ");
        }
    }

    printRow(["Address", "Handle", "Refs", "Holds", "State", "Type"], widths);
    if (start !== undefined) {
        show(fromHost(start), "");
        return;
    }
    const root = Layout.named("complib_kmode::debugger::RootItem");
    for (const item of values(Place.global("g_cl_roots", "complib_kmode::debugger::Roots").at("list.data.value"))) {
        show(new Place(item, root).at("address").word(), "");
    }
}

/** @param {number} number @returns {string} the text that a record refers to */
function note(number) {
    const notes = Place.global("g_cl_trace_notes", "complib_kmode::trace::notes::Notebook").at("notes.data.value");
    const texts = notes.at("texts").elements();
    if (notes.at("written").number() - number > texts.length) {
        return "(text no longer kept)";
    }
    const text = texts[number % texts.length];
    return readText(text.at("bytes").address, text.at("len").number());
}

/**
 * One argument, as complib-kmode/src/trace/format.rs shows it.
 * @param {number} kind
 * @param {Wide[]} words
 * @param {string[]} placeholder its `#`, `0`, width and radix
 * @returns {string}
 */
function formatArgument(kind, [first, second], [prefixed, zeroFilled, width, radix]) {
    const [SIGNED, TEXT, CUSTOM, WIDE, NOTE] = [2, 3, 4, 5, 6];
    let [number, lead] = [first, prefixed && radix ? "0x" : ""];
    if (kind === TEXT) {
        return readText(first, second.number()).padEnd(Number(width));
    } else if (kind === NOTE) {
        return note(first.number());
    } else if (kind === CUSTOM && !radix) {
        // Only the driver's code knows how to show it.
        return `<${first.hex()}>`;
    } else if (kind === WIDE) {
        number = new Wide(first.limbs.concat(second.limbs));
    } else if (kind === SIGNED && radix && second.number() < 64) {
        number = new Wide([first.limbs[0] % Math.pow(2, second.number())]);
    } else if (kind === SIGNED && !radix && first.limbs[1] >= TWO_32 / 2) {
        [number, lead] = [new Wide(first.limbs.map((limb) => ~limb >>> 0)).plus(1), "-"];
    }
    const digits = radix === "X" ? number.digits(16).toUpperCase() : number.digits(radix ? 16 : 10);
    return zeroFilled ? lead + digits.padStart(width - lead.length, "0") : (lead + digits).padStart(Number(width));
}

/** @param {Place} site @param {Wide} kinds @param {Wide[]} words the arguments @returns {string} */
function formatLine(site, kinds, words) {
    const [ERROR, ENTRY, EXIT, PHRASE] = [2, 1, 2, 7];
    const shape = site.at("shape").number();
    const isError = site.at("level").number() <= ERROR;
    const mark = shape === ENTRY ? " [" : shape === EXIT ? " ]" : isError ? " !ERROR!: " : ": ";
    let next = 0;
    const fill = (match, ...placeholder) => {
        if (match === "{{" || match === "}}") {
            return match[0];
        }
        const index = next++;
        const parts = placeholder.slice(0, 4).map((part) => part || "");
        const kind = (kinds.limbs[index >> 2] >>> (8 * (index & 3))) & 0xff;
        const argument = words.slice(2 * index);
        if (kind === PHRASE) {
            return expand(readText(argument[0], argument[1].number()));
        }
        return formatArgument(kind, argument, parts);
    };
    const expand = (format) => format.replace(/\{\{|\}\}|\{(?::(#)?(0)?(\d*)([xX])?)?\}/g, fill);
    return `[AL]:${site.at("function").text()}()${mark}${expand(site.at("format").text())}`;
}

/**
 * !ibtrace [count]: the newest records of all processors in time order, printed or not, after the
 * number of bugs that the driver has reported.
 * @param {*} [count] 100 unless given; 0 for all
 */
function ibtrace(count = 100) {
    const [TIME, SITE, KINDS, ORIGIN, ARGUMENTS] = [0, 1, 2, 3, 4];
    const site = Layout.named("complib_kmode::trace::record::Site");
    const records = [];
    let written = 0;
    for (const ring of Place.global("g_cl_trace", "complib_kmode::trace::record::TraceRings").at("rings").elements()) {
        const [head, slots] = [ring.at("head").number(), ring.at("slots").elements()];
        written += head + ring.at("refused").number();
        for (let position = Math.max(0, head - slots.length); position < head; position++) {
            // Any other stamp means that the machine stopped while the record was being written.
            const slot = slots[position % slots.length];
            if (slot.at("stamp").number() === Math.floor(position / slots.length) + 1) {
                records.push({ order: records.length, words: slot.at("words").words() });
            }
        }
    }
    records.sort((a, b) => a.words[TIME].number() - b.words[TIME].number() || a.order - b.order);
    const [level, flags] = ["g_al_dbg_level", "g_al_dbg_flags"].map((name) => read(Place.addressOf(name), 1, 4)[0]);
    const bugs = new Wide(read(Place.addressOf("g_cl_bug_count"), 2, 4)).number();
    print(`Level ${level}, flags 0x${flags.toString(16)}: ${written} written, ${records.length} kept, ${bugs} bugs`);
    const widths = [15, 3, 8];
    printRow(["Seconds", "CPU", "Thread", "Line"], widths);
    for (const { words } of records.slice(-Number(count))) {
        const [thread, processor] = words[ORIGIN].limbs;
        const line = formatLine(new Place(words[SITE], site), words[KINDS], words.slice(ARGUMENTS));
        printRow([(words[TIME].number() / 1e9).toFixed(6), processor, thread.toString(16), line], widths);
    }
}

/** !ibbudget: how long each DPC and timer routine has run at dispatch level. */
function ibbudget() {
    const BAR = 40;
    const budget = Place.global("g_cl_budget", "complib_kmode::defer::budget::Budget");
    const queues = budget.at("statistics").elements().map((queue) => queue.elements());
    const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
    print(`Budget ${budget.at("budget_ns").number() / 1000} us`);
    budget.at("names.data.value").elements().forEach((name, routine) => {
        if (name.word().number() === 0) {
            return;
        }
        const each = (field) => queues.map((queue) => queue[routine].at(field).number());
        const histograms = queues.map((queue) => queue[routine].at("histogram").words());
        const buckets = histograms[0].map((_, at) => sum(histograms.map((histogram) => histogram[at].number())));
        print(
            `${name.text()}: ${sum(buckets)} runs, ${sum(each("overruns"))} overruns, ` +
                `${sum(each("deferrals"))} deferrals, longest ${Math.max(...each("max_ns")) / 1000} us`
        );
        buckets.forEach((runs, at) => {
            const range = at === buckets.length - 1 ? `>= ${1 << (at - 1)} us` : `< ${1 << at} us`;
            if (runs !== 0) {
                printRow([range, runs, "#".repeat(Math.ceil((BAR * runs) / Math.max(...buckets)))], [14, 10]);
            }
        });
    });
}

/** Called by the debugger. @returns {Array} what the script adds to it */
// eslint-disable-next-line no-unused-vars
function initializeScript() {
    const alias = (command) => new host.functionAlias(command, command.name);
    return [new host.apiVersionSupport(1, 3), ...[ibobjects, ibtrace, ibleaks, ibbudget].map(alias)];
}
