tools:
  - class_name: tests.support.verl.user_code.Tally
    config: {type: native}
    tool_schema:
      type: function
      function:
        name: add
        description: Adds to a total.
        parameters: {type: object, properties: {amount: {type: integer}}, required: [amount]}
