doc: BAGEL's training mask of causal, full and noise splits. An image holds one position id.

layout:
  - mix:
      - text
      - image: {positions: span.start}
      - noised: {positions: span.start, advances: false}

rules:
  - all sees text, image causally
  - image[i] sees image[i]
  - noised[i] sees noised[i]

checks:
  noise_stays_out: text, image never reaches noised
  noise_stays_apart: noised[i] never reaches noised[!=i]
  no_later_text: all never reaches later text
