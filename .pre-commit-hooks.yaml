- id: perceive-graph
  name: perceive-graph check
  description: Prove the checks of the attention specs in a folder.
  entry: perceive-graph check --strict
  language: python
  args: [specs]
  types: [yaml]
  # A change to one file can break the specs that extend it, so the whole folder is checked.
  pass_filenames: false
