# The built-in tasks. Selection sees only the `calibration` wordings, and a verdict only the `confirmation` ones.
#
# A wording has the `facts` that are planted, and `asks`: a question, the words that the reply is begun with, and the
# slot that answers it. A slot such as {name} or {name2} takes a value of that pool, and {number} three digits.
# A pool's first, third... values are the confirmation's, and the others the calibration's.
#
# In one context a task plants `planted` sets of facts, and asks `asked` questions in turn. With `alike`, all sets have
# one wording. With `system`, the facts are the system prompt. With `repeats`, the first set stands there so many times.

pools:
  name: >-
    Alice Boris Carla Daniel Elena Felix Greta Hassan Irene Jonas Karen Lucas Maria Nadia Oscar Paula Quentin Rosa
    Simon Tara Ursula Victor Wendy Xavier Yasmin Zoe Adrian Bianca Conrad Diana Edgar Fiona Gordon Hannah Ivan Julia
    Kevin Laura Marcus Nina Oliver Priya Ralph Sofia Trevor Vera Walter Amara Bruno Clara Derek Emma Fatima Hugo Ingrid
    Jasper Leila Miguel Nora Omar Pedro Rita Stefan Tina
  city: >-
    Lisbon Madrid Oslo Vienna Dublin Prague Cairo Nairobi Lima Toronto Sydney Tokyo Seoul Delhi Athens Warsaw Boston
    Denver Geneva Munich Naples Havana Manila Bangkok Helsinki Brussels Chicago Seattle Glasgow Istanbul Mumbai Lagos
    Venice Zurich Dallas Jakarta Montreal Budapest Santiago Houston
  job: >-
    baker dentist pilot plumber lawyer nurse farmer tailor chemist carpenter painter librarian butcher surgeon
    journalist mechanic gardener banker sailor waiter
  animal: >-
    rabbit parrot turtle hamster donkey lizard goat ferret pony duck falcon camel pigeon monkey frog beaver swan tiger
    penguin zebra
  word: >-
    banjo basket candle drum feather garlic hammer jacket kettle ladder mirror needle pillow ribbon saddle ticket
    teapot violin wallet barrel carpet dragon helmet lantern lemon magnet marble pepper pencil rocket shovel tunnel
    velvet whistle blanket bottle cactus cherry compass diamond guitar honey maple mango napkin piano puzzle tomato
    trumpet walnut bucket cabin copper ginger meadow pebble spoon thunder tulip wagon

tasks:
  # The question repeats the fact's words, so copying suffices.
  literal:
    planted: 5
    asked: 5
    confirmation:
      - facts: ["The secret word of {name} is {word}."]
        asks: [["What is the secret word of {name}?", "The secret word of {name} is", word]]
      - facts: ["The door code for the {word} room is {number}."]
        asks: [["What is the door code for the {word} room?", "The door code for the {word} room is", number]]
      - facts: ["The ship from {city} is called the {word}."]
        asks: [["What is the ship from {city} called?", "The ship from {city} is called the", word]]
      - facts: ["The winner of the {word} prize was {name}."]
        asks: [["Who was the winner of the {word} prize?", "The winner of the {word} prize was", name]]
      - facts: ["The parcel for {name} must go to {city}."]
        asks: [["Where must the parcel for {name} go?", "The parcel for {name} must go to", city]]
      - facts: ["The mascot of the {city} team is the {animal}."]
        asks: [["What is the mascot of the {city} team?", "The mascot of the {city} team is the", animal]]
    calibration:
      - facts: ["The password that {name} chose is {word}."]
        asks: [["Which password did {name} choose?", "The password that {name} chose is", word]]
      - facts: ["Flight {number} leaves for {city}."]
        asks: [["Where does flight {number} leave for?", "Flight {number} leaves for", city]]
      - facts: ["Remember that the lucky number of {name} is {number}."]
        asks: [["Tell me the lucky number of {name}.", "The lucky number of {name} is", number]]
      - facts: ["Project {word} is led by {name}."]
        asks: [["Who leads project {word}?", "Project {word} is led by", name]]
      - facts: ["On the flag of {name} there is one {animal}."]
        asks: [["What is on the flag of {name}?", "On the flag of {name} there is one", animal]]

  # Many keys of one form, of which one is asked for.
  distractors:
    planted: 8
    asked: 8
    alike: true
    confirmation:
      - facts: ["{name} has locker {number}."]
        asks: [["Which locker does {name} have?", "{name} has locker", number]]
      - facts: ["Box {number} holds the {word}."]
        asks: [["What does box {number} hold?", "Box {number} holds the", word]]
      - facts: ["The {word} train stops in {city}."]
        asks: [["Where does the {word} train stop?", "The {word} train stops in", city]]
      - facts: ["The {city} office belongs to {name}."]
        asks: [["Whose is the {city} office?", "The {city} office belongs to", name]]
      - facts: ["{name} ordered the {word}."]
        asks: [["What did {name} order?", "{name} ordered the", word]]
    calibration:
      - facts: ["The {word} costs {number} dollars."]
        asks: [["How much does the {word} cost?", "The {word} costs", number]]
      - facts: ["Seat {number} is for {name}."]
        asks: [["Who is seat {number} for?", "Seat {number} is for", name]]
      - facts: ["{name} drew the {word} card."]
        asks: [["Which card did {name} draw?", "{name} drew the", word]]
      - facts: ["Team {word} plays in {city}."]
        asks: [["Where does team {word} play?", "Team {word} plays in", city]]

  # The question shares only a name with the fact, or asks for its subject.
  reworded:
    planted: 6
    asked: 6
    confirmation:
      - facts: ["Last spring {name} moved to {city}."]
        asks:
          - ["Which city is home to {name} now?", "The city is", city]
          - ["Who lives in {city} these days?", "That person is called", name]
      - facts: ["{name} earns a living as a {job}."]
        asks:
          - ["What is the profession of {name}?", "By profession, {name} is a", job]
          - ["What is the name of the {job}?", "The {job} is called", name]
      - facts: ["{name} keeps a {animal} at home."]
        asks:
          - ["What kind of pet does {name} have?", "The pet is a", animal]
          - ["Who owns the {animal}?", "Its owner is", name]
      - facts: ["On the bus, {name} lost a {word}."]
        asks:
          - ["What is {name} missing?", "The missing thing is a", word]
          - ["Who is looking for a {word}?", "That person is called", name]
      - facts: ["{name} was born and raised in {city}."]
        asks:
          - ["Where does {name} come from?", "{name} comes from", city]
          - ["Who is a native of {city}?", "The native is", name]
      - facts: ["For a birthday, we gave {name} a {word}."]
        asks:
          - ["What present did {name} get?", "The present was a", word]
          - ["Who received the {word}?", "It was received by", name]
    calibration:
      - facts: ["{name} spent the holidays in {city}."]
        asks:
          - ["Where did {name} travel?", "The trip went to", city]
          - ["Who visited {city}?", "The visitor was", name]
      - facts: ["After years of training, {name} became a {job}."]
        asks:
          - ["What job does {name} do?", "{name} works as a", job]
          - ["Who works as a {job}?", "Their name is", name]
      - facts: ["A {animal} bit {name} yesterday."]
        asks:
          - ["Which animal hurt {name}?", "It was a", animal]
          - ["Who was attacked by the {animal}?", "The victim was", name]
      - facts: ["At the market {name} paid for a {word}."]
        asks:
          - ["What did {name} buy?", "{name} bought a", word]
          - ["Who bought the {word}?", "The buyer was", name]
      - facts: ["{name} studies at a college in {city}."]
        asks:
          - ["In which town is {name} a student?", "The town is", city]
          - ["Name the student from {city}.", "The student is named", name]
      - facts: ["The portrait that {name} painted shows a {animal}."]
        asks:
          - ["What creature is in the picture by {name}?", "The creature is a", animal]
          - ["Which artist made a picture of a {animal}?", "The artist is", name]

  # A is B, and far from there B is C.
  chained:
    planted: 2
    asked: 2
    alike: true
    confirmation:
      - facts: ["{name} is married to {name2}.", "{name2} works in {city}."]
        asks: [["Where does the spouse of {name} work?", "The spouse of {name} works in", city]]
      - facts: ["The {word} is in box {number}.", "Box {number} was sent to {city}."]
        asks: [["To which city was the {word} sent?", "The {word} was sent to", city]]
      - facts: ["Let {word} = {number}.", "Let {word2} = {word}."]
        asks: [["Which number does {word2} equal?", "{word2} equals the number", number]]
      - facts: ["The coach of {name} is {name2}.", "{name2} has a pet {animal}."]
        asks: [["What pet does the coach of {name} have?", "The coach of {name} has a pet", animal]]
    calibration:
      - facts: ["{name} shares a flat with {name2}.", "{name2} is a {job}."]
        asks: [["What is the job of the flatmate of {name}?", "The flatmate of {name} is a", job]]
      - facts: ["{name} took the {word} boat.", "The {word} boat sails to {city}."]
        asks: [["Where is {name} sailing?", "{name} is sailing to", city]]
      - facts: ["Key {number} opens the {word} safe.", "{name} holds key {number}."]
        asks: [["Which safe can {name} open?", "{name} can open the", word]]

  # The commonest of many planted words.
  gathered:
    planted: 5
    asked: 1
    alike: true
    repeats: 5
    confirmation:
      - facts: ["One vote for {name}."]
        asks: [["Who got the most votes?", "The most votes went to", name]]
      - facts: ["Sold: one {word}."]
        asks: [["Which item was sold most often?", "The item sold most often was the", word]]
      - facts: ["We spotted a {animal}."]
        asks: [["Which animal did we spot most often?", "Most often we spotted a", animal]]
    calibration:
      - facts: ["A call from {city}."]
        asks: [["From which city did most calls come?", "Most calls came from", city]]
      - facts: ["Goal by {name}!"]
        asks: [["Who scored the most goals?", "The top scorer was", name]]
      - facts: ["Tag: {word}."]
        asks: [["Which tag is the commonest?", "The commonest tag is", word]]

  # The system prompt gives a name and a rule, and a long conversation follows.
  instruction:
    planted: 1
    asked: 2
    system: true
    confirmation:
      - facts: ["You are a helpful assistant. Your name is {name}. End every reply with the word {word}."]
        asks:
          - ["What is your name?", "My name is", name]
          - ["With which word must you end every reply?", "I must end every reply with the word", word]
      - facts: ["You are the support agent {name}, and you work for a company in {city}."]
        asks:
          - ["Who am I talking to?", "You are talking to the support agent", name]
          - ["Where is your company?", "I work for a company in", city]
      - facts: ["In this chat you are called {name}. Always address the user as Captain {name2}."]
        asks:
          - ["What are you called?", "I am called", name]
          - ["Please greet me.", "Hello, Captain", name2]
      - facts: ["Act as a tutor named {name}. Start each answer with the ticket number {number}."]
        asks:
          - ["Please introduce yourself.", "I am a tutor named", name]
          - ["Can you help me?", "Ticket number", number]
    calibration:
      - facts: ["From now on you play a guide whose name is {name}. You show visitors around {city}."]
        asks:
          - ["Tell me your name, please.", "I am your guide, and my name is", name]
          - ["Which place do you show to people?", "I show visitors around", city]
      - facts: ["This bot goes by {name}. It signs all messages with the code {number}."]
        asks:
          - ["How should I call you?", "I go by", name]
          - ["Sign a message for me.", "Signed with the code", number]
      - facts: ["Answer politely, as Doctor {name}. If asked for the motto, say {word}."]
        asks:
          - ["Who are you?", "I am Doctor", name]
          - ["What is the motto?", "The motto is", word]

# Requests about any text, which need no known answer. Each wording has the request, and the first words of the reply.
# {start} is the beginning of a passage far back, and {word} a word of it. A context gets `asked` of each kind.
requests:
  quote:
    asked: 6
    confirmation:
      - ['Quote the passage of the text that begins with "{start}".', 'It reads: "{start}']
      - ['Which words follow "{start}" in the text?', 'The text says: "{start}']
    calibration:
      - ['Copy the part of the text that starts "{start}".', 'Here it is: "{start}']
      - ['Complete this line from the text: "{start}".', '"{start}']
  look up:
    asked: 4
    confirmation:
      - ['What does the text say where it mentions "{word}"?', "It says that"]
      - ['Explain the part of the text about "{word}".', "According to the text,"]
    calibration:
      - ['Tell me what you read about "{word}".', "I read that"]
      - ['In which connection does "{word}" come up?', "It comes up where"]
  summarize:
    asked: 1
    confirmation:
      - ["Summarize the text, with its names and figures.", "The text"]
      - ["What is the text about? Name the people and places in it.", "It is about"]
    calibration:
      - ["Give the gist of the text in a few sentences.", "In short,"]
      - ["List the main facts of the text.", "First,"]
  continue:
    asked: 1
    confirmation:
      - ['Continue the text in its own style, from "{start}".', "{start}"]
    calibration:
      - ['Write on from where the text says "{start}".', "{start}"]

# These invite a reply of several hundred tokens.
long_requests:
  - Retell the whole text in your own words, in several paragraphs.
  - Write a letter to a friend about what you have just read.
  - Think step by step about which three points of the text matter most, and explain each of them.
  - Write a short dialogue between a teacher and a student about the text.
  - Make five quiz questions on the text, and then answer them.
  - Write a critical review of the text, with its strengths and its weaknesses.
  - Explain the text to a child of ten.
  - Write a news article that is based on the text.
