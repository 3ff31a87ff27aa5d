"""From a finding to a fix: scenarios, fixes and reduction all ask the judge again."""
