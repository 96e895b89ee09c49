doc: Gemma 3's mask. It is causal but within each image, and five layers in six have a window.

params:
  window: {default: 1024, min: 1}

layout:
  - mix: [text: {generated: true}, image]

layers: [local: 5, global: 1]

rules:
  - all sees all causally where key.pos > query.pos - window if local
  - image[i] sees image[i] where key.pos > query.pos - window if local
  - all sees all causally if not local
  - image[i] sees image[i] if not local

checks:
  no_later_text: all never reaches later text
  no_later_image: image[i] never reaches image[>i]
  text_is_causal: text never reaches later all
