"use strict";

// DOM helpers and number formats. Strings only ever become text nodes, never markup.

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children.flat()) element.append(child);
  return element;
}

function html(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  const namespace = document.querySelector("svg").namespaceURI;
  return filled(document.createElementNS(namespace, tag), attributes, children);
}

const byId = (id) => document.getElementById(id);
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const least = (numbers) => numbers.reduce((a, b) => Math.min(a, b), Infinity);
const most = (numbers) => numbers.reduce((a, b) => Math.max(a, b), -Infinity);

const figure = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 }).format;
const percent = (share) => `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;

function inUnits(number, step, units) {
  const power = Math.floor(Math.log(Math.max(number, 1)) / Math.log(step));
  const index = Math.min(power, units.length - 1);
  return number ? `${figure(number / step ** index)} ${units[index]}`.trim() : "0";
}

const duration = (seconds) => inUnits(seconds * 1e9, 1000, ["ns", "µs", "ms", "s"]);
const bytes = (count) => inUnits(count, 1024, ["B", "KiB", "MiB", "GiB"]);
const amount = (count) => inUnits(count, 1000, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"]);
