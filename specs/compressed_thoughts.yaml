doc: LightThinker's thoughts. Each is seen only by its summary, so that it can leave the cache.

layout:
  - question
  - repeat: any
    of: [thought: {generated: true}, summary: {min: 1}]
  - answer: {generated: true}

rules:
  - all sees all except thought causally
  - thought[i], summary[i] sees thought[i] causally

checks:
  evictable: all except thought[i], summary[i] never reaches thought[i] except via summary[i]
  no_future: all never reaches later all
