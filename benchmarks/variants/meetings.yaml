doc: A remark hears the last minute and its own speaker. Only its notes outlast a meeting.
layout:
  - repeat: any
    of:
      - agenda: {min: 1}
      - repeat: any
        of:
          - remark:
              attrs: {second: {rising: true}, speaker: {per: span, min: 0, max: 3}}
      - notes: {generated: true}
rules:
  - all[t] sees agenda[t], notes[<=t] causally
  - remark[t] sees remark[t] causally where query.second - key.second < 60
  - remark[t] sees remark[t] causally where key.speaker == query.speaker
  - notes[t] sees remark[t]
checks:
  on_record: all[t] never reaches remark[<t] except via notes
  no_future: all never reaches later all
