"""Files behind one interface. It knows neither an engine nor an agent."""
