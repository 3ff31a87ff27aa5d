"""Text, tables and pictures. Views only read results, and import notebook libraries late."""
