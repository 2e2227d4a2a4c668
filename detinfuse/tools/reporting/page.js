// The keys of `data`, which page.py builds:
//   arms      The arm names.
//   findings  One score per arm, benchmark (`label`) and category. The category "" is the overall score.
//   browsers  One list of questions per arm and benchmark. A question's `before` and `told_before` are the baseline's
//             answer and detection text, and its `scene` is an index into `scenes`. A list's `without_detections` is
//             "baseline" or "arm" if only that one had no detections.
//   scenes    The boxes and detection text of a prompt. `photo` is an index into `photos`.
//   worst     For each detection benchmark, the images with the most errors.
//   photos    Thumbnails as data URLs, or null for an unreadable image.
const data = JSON.parse(document.getElementById("data").textContent);
const ARM_COLORS = [
  "#596175", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#b08000", "#56b4e9", "#7b3fbf",
  "#111111", "#8c510a", "#b2182b", "#66a61e", "#0b3d6b", "#e7298a", "#999999", "#01665e",
];
const SVG_TAGS = ["svg", "rect", "text", "circle", "line", "title"];
const PAGE_SIZE = 12;

const getElement = (id) => document.getElementById(id);
const getDistinct = (values) => [...new Set(values)];
const getArmColor = (arm) => ARM_COLORS[data.arms.indexOf(arm) % ARM_COLORS.length];

// String children become text nodes, so data is never parsed as HTML.
function createNode(tag, attributes, ...children) {
  const node = SVG_TAGS.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function createFigure(caption, height, shapes) {
  const svg = createNode("svg", { viewBox: `0 0 360 ${height}` }, ...shapes);
  return createNode("figure", {}, createNode("figcaption", {}, caption), svg);
}

// One bar per category and arm. A benchmark without categories shows its overall score.
function createCategoryChart(label, armScores) {
  const categoryScores = armScores.filter((armScore) => armScore.category);
  const bars = categoryScores.length ? categoryScores : armScores;
  const maxScore = Math.max(100, ...bars.map((bar) => bar.score));
  const shapes = [];
  let y = 0;
  for (const category of getDistinct(bars.map((bar) => bar.category))) {
    y += 18;
    shapes.push(createNode("text", { x: 0, y: y - 3 }, category || "all"));
    for (const { arm, score } of bars.filter((bar) => bar.category === category)) {
      const width = (320 * score) / maxScore;
      const tooltip = createNode("title", {}, arm);
      shapes.push(createNode("rect", { x: 0, y, width, height: 10, fill: getArmColor(arm) }, tooltip));
      y += 12;
      shapes.push(createNode("text", { x: width + 4, y: y - 3 }, score.toFixed(1)));
    }
  }
  return createFigure(label, y + 4, shapes);
}

// A scatter plot of each arm's overall score against its mean number of detection tokens.
function createTokenChart(label, armScores) {
  const points = armScores.filter((armScore) => !armScore.category);
  if (!points.length) return createFigure(label, 210, []);
  const scores = points.map((point) => point.score);
  const minScore = Math.floor(Math.min(...scores) - 1);
  const maxScore = Math.ceil(Math.max(...scores) + 1);
  const maxTokens = Math.ceil(Math.max(10, ...points.map((point) => point.tokens)));
  const toX = (tokens) => 50 + (280 * tokens) / maxTokens;
  const toY = (score) => 170 - (160 * (score - minScore)) / (maxScore - minScore);
  const shapes = [createNode("text", { x: 190, y: 205, "text-anchor": "middle" }, "detection tokens per question")];
  for (const fraction of [0, 0.5, 1]) {
    const score = minScore + fraction * (maxScore - minScore);
    const tokens = fraction * maxTokens;
    shapes.push(createNode("line", { x1: 40, x2: 340, y1: toY(score), y2: toY(score), stroke: "#dde1ea" }));
    shapes.push(createNode("text", { x: 36, y: toY(score) + 4, "text-anchor": "end" }, score.toFixed(1)));
    shapes.push(createNode("text", { x: toX(tokens), y: 188, "text-anchor": "middle" }, tokens.toFixed(0)));
  }
  for (const { arm, score, tokens } of points) {
    const tooltip = createNode("title", {}, `${arm}: ${score.toFixed(2)}`);
    shapes.push(createNode("circle", { cx: toX(tokens), cy: toY(score), r: 5, fill: getArmColor(arm) }, tooltip));
  }
  return createFigure(label, 210, shapes);
}

// Return a box and its label. `box` is (x1, y1, x2, y2), from 0 to 1.
function createBoxOverlay({ label, kind, box }) {
  const [left, top, right, bottom] = box.map((fraction) => 100 * fraction);
  const boxStyle = `left:${left}%;top:${top}%;width:${right - left}%;height:${bottom - top}%`;
  // The label is above the box if it fits there. The translation keeps it within the image's width.
  const labelStyle = `left:${left}%;translate:-${left}%;top:max(0px, ${top}% - 1lh)`;
  return [
    createNode("div", { class: `box ${kind ?? ""}`, style: boxStyle, role: "img", "aria-label": label }),
    createNode("span", { class: "box-label", style: labelStyle }, label),
  ];
}

function showEnlarged(frame) {
  const { naturalWidth, naturalHeight } = frame.querySelector("img");
  const enlargedFrame = frame.cloneNode(true);
  for (const box of enlargedFrame.querySelectorAll(".box")) box.tabIndex = 0;
  const dialog = getElement("enlarged");
  dialog.style.setProperty("--aspect", naturalWidth / naturalHeight);
  dialog.lastElementChild.replaceChildren(enlargedFrame);
  dialog.showModal();
}

function createImageButton(imageIndex, boxes, imageName) {
  const dataUrl = data.photos[imageIndex];
  if (!dataUrl) return createNode("p", { class: "note" }, "The image is not embedded in this page.");
  // Smaller boxes are drawn last, so that every box can be hovered.
  const getArea = ({ box }) => (box[2] - box[0]) * (box[3] - box[1]);
  const overlays = [...boxes].sort((first, second) => getArea(second) - getArea(first)).flatMap(createBoxOverlay);
  const image = createNode("img", { src: dataUrl, alt: imageName });
  const frame = createNode("div", { class: "image-frame" }, image, ...overlays);
  const button = createNode("button", { class: "image-button", "aria-label": `Enlarge ${imageName}` }, frame);
  button.onclick = () => showEnlarged(frame);
  return button;
}

function createFieldList(fields) {
  const nodes = fields.flatMap(([name, value]) => [createNode("dt", {}, name), createNode("dd", {}, value)]);
  return createNode("dl", {}, ...nodes);
}

function formatClassCounts(boxes) {
  const labels = boxes.map((box) => box.label);
  const counts = getDistinct(labels).map((label) => `${labels.filter((other) => other === label).length} ${label}`);
  return counts.join(", ") || "none";
}

function createDetectionErrorCard(image) {
  const boxes = ["right", "missed", "false"].flatMap((kind) => image[kind].map((box) => ({ ...box, kind })));
  const fields = [
    ["Image", image.path],
    ["Missed", formatClassCounts(image.missed)],
    ["False", formatClassCounts(image.false)],
    ["Right", formatClassCounts(image.right)],
  ];
  const button = createImageButton(image.photo, boxes, image.path);
  return createNode("article", { class: "wrong" }, button, createFieldList(fields));
}

// Return the (name, value) pairs of both arms. The baseline's fields are null if there is no baseline.
function listAnswerFields(question, detectionText, armWithoutDetections) {
  if (armWithoutDetections === "baseline") {
    return [
      ["Detections", detectionText || "none"],
      ["Without detections", question.before],
      ["With detections", question.answer],
    ];
  }
  if (armWithoutDetections === "arm") {
    return [
      ["Detections", question.told_before || "none"],
      ["With detections", question.before],
      ["Without detections", question.answer],
    ];
  }
  return [
    ["Baseline detections", question.told_before === "" ? "none" : question.told_before],
    ["Baseline answer", question.before],
    ["Detections", detectionText || "none"],
    ["Answer", question.answer],
  ];
}

function createQuestionCard(question, armWithoutDetections) {
  const scene = data.scenes[question.scene];
  const fields = [
    ["Image", question.image],
    [`Question ${question.id}`, question.prompt],
    ["Expected", question.expected],
    ...listAnswerFields(question, scene.text, armWithoutDetections),
  ].filter(([, value]) => value !== null);
  const button = createImageButton(scene.photo, scene.boxes, question.image);
  return createNode("article", { class: question.kind }, button, createFieldList(fields));
}

let pageIndex = 0;
const getSelectedList = () => data.browsers[getElement("question-list").value];
const getSelectedQuestions = () => getSelectedList()?.questions ?? [];

function showPage(requestedIndex) {
  const outcome = getElement("outcome").value;
  const category = getElement("category").value;
  const questions = getSelectedQuestions().filter(
    (question) => question.kind === outcome && (!category || question.category === category),
  );
  const pageCount = Math.max(1, Math.ceil(questions.length / PAGE_SIZE));
  pageIndex = Math.min(Math.max(requestedIndex, 0), pageCount - 1);
  const pageQuestions = questions.slice(pageIndex * PAGE_SIZE, (pageIndex + 1) * PAGE_SIZE);
  const cards = pageQuestions.map((question) => createQuestionCard(question, getSelectedList().without_detections));
  getElement("questions").replaceChildren(...cards);
  getElement("page-status").textContent = `${questions.length} questions, page ${pageIndex + 1} of ${pageCount}`;
}

// Fill the outcome and category filters for the selected arm and benchmark, and show its first page.
function resetFilters() {
  const questions = getSelectedQuestions();
  const listValues = (field) => getDistinct(questions.map((question) => question[field])).filter(Boolean).sort();
  const countOutcome = (outcome) => questions.filter((question) => question.kind === outcome).length;
  const outcomes = listValues("kind").reverse();
  const outcomeOptions = outcomes.map((outcome) => new Option(`${outcome} (${countOutcome(outcome)})`, outcome));
  const categoryOptions = listValues("category").map((category) => new Option(category, category));
  getElement("outcome").replaceChildren(...outcomeOptions);
  getElement("category").replaceChildren(new Option("all categories", ""), ...categoryOptions);
  showPage(0);
}

for (const legend of document.querySelectorAll(".legend")) {
  for (const arm of data.arms) {
    legend.append(createNode("span", { style: `color:${getArmColor(arm)}` }, `● ${arm}`), " ");
  }
}
for (const label of getDistinct(data.findings.map((armScore) => armScore.label))) {
  const armScores = data.findings.filter((armScore) => armScore.label === label);
  getElement("by-category").append(createCategoryChart(label, armScores));
  getElement("by-tokens").append(createTokenChart(label, armScores));
}
for (const { arm, label, photos: images } of data.worst) {
  getElement("worst").append(
    createNode("h2", {}, `Worst images of ${label}: ${arm}`),
    createNode("p", { class: "note" }, "Missed boxes are dashed and yellow, false ones red, and right ones green."),
    createNode("div", { class: "grid" }, ...images.map(createDetectionErrorCard)),
  );
}
getElement("question-list").append(...data.browsers.map(({ arm, label }, index) => new Option(`${arm}: ${label}`, index)));
getElement("boxes").onchange = (event) => getElement("enlarged").classList.toggle("boxes-hidden", !event.target.checked);
getElement("question-list").onchange = resetFilters;
getElement("outcome").onchange = () => showPage(0);
getElement("category").onchange = () => showPage(0);
getElement("previous").onclick = () => showPage(pageIndex - 1);
getElement("next").onclick = () => showPage(pageIndex + 1);
resetFilters();
