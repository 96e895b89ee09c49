doc: Speakers remember their own lines and the scene, and hear only the last line of the others.
layout:
  - scene
  - repeat: any
    of: [line: {attrs: [speaker]}]
rules:
  - scene sees scene
  - line sees scene
  - line sees line causally where key.speaker == query.speaker
  - line[i] sees line[i-1]
checks:
  no_future: line never reaches later line
