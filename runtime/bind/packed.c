// Lists of i32 that never change, for lua/fi/internal/packed.lua. A list that adds to the longest one in its
// buffer shares that buffer, so a sequence gets a page in constant time, and earlier tables stay as they
// were.
#include <string.h>

#include "bind/bind.h"

typedef struct packed_list {
  const char *tag;
  int64_t count;
  struct packed_list *home; // which has the entries: this list, or else its user value
  int64_t used, room;       // of a home
  int32_t entries[];
} packed_list;

static const char TAG; // whose address no other userdata starts with

static packed_list *list_at(lua_State *L, int index) {
  packed_list *list = lua_touserdata(L, index);
  return list && lua_rawlen(L, index) >= sizeof *list && list->tag == &TAG ? list : NULL;
}

static packed_list *arg_list(firt_call *call, int index) {
  packed_list *list = list_at(call->L, index);
  if (!list) firt_call_reject(call, index, "list", "a packed list");
  return list;
}

static packed_list *push_list(lua_State *L, int64_t count, int64_t room) {
  packed_list *list = lua_newuserdatauv(L, sizeof *list + (size_t)room * sizeof(int32_t), 1);
  *list = (packed_list){&TAG, count, list, 0, room};
  return list;
}

int firt_bind_pack(firt_call *call) {
  enum { LIST = 1, COUNT, VALUES, FIRST, LAST };
  lua_State *L = call->L;
  const packed_list *old = lua_isnil(L, LIST) ? NULL : arg_list(call, LIST);
  int64_t held = old ? old->count : 0, count = firt_arg_integer(call, COUNT, "count", 0, INT32_MAX);
  firt_arg_expect(call, VALUES, "values", LUA_TTABLE);
  int64_t first = firt_arg_integer(call, FIRST, "first", 1, held + 1);
  int64_t last = firt_arg_integer(call, LAST, "last", count > held ? count : 0, count);
  packed_list *list = push_list(L, count, 0); // first, since a finalizer may add to the same buffer
  if (old && (last < first || (first > old->home->used && count <= old->home->room))) {
    list->home = old->home;
    old == old->home ? lua_pushvalue(L, LIST) : (void)lua_getiuservalue(L, LIST, 1);
    lua_setiuservalue(L, -2, 1);
  } else {
    list = push_list(L, count, count + count / 2);
    if (old)
      memcpy(list->entries, old->home->entries, (size_t)(held < count ? held : count) * sizeof(int32_t));
  }
  if (count > list->home->used) list->home->used = count;
  for (int64_t i = first; i <= last; i++, lua_pop(L, 1)) {
    lua_rawgeti(L, VALUES, i);
    list->home->entries[i - 1] = (int32_t)firt_arg_integer(call, -1, "a value", INT32_MIN, INT32_MAX);
  }
  return 1;
}

int firt_bind_unpack(firt_call *call) {
  const packed_list *list = arg_list(call, 1);
  firt_arg_expect(call, 2, "array", LUA_TTABLE);
  lua_Integer length = (lua_Integer)lua_rawlen(call->L, 2);
  for (int64_t i = 0; i < list->count; i++) {
    lua_pushinteger(call->L, list->home->entries[i]);
    lua_rawseti(call->L, 2, ++length);
  }
  return 1;
}

const firt_page_list *firt_push_page_lists(firt_call *call, int index, bool has_rows, int64_t *count) {
  lua_State *L = call->L;
  if (!lua_istable(L, index) ||
      luaL_getmetafield(L, index, has_rows ? "__packed_rows" : "__packed") != LUA_TTABLE)
    return NULL;
  int parts = lua_gettop(L);
  *count = (int64_t)lua_rawlen(L, parts);
  if (*count > INT32_MAX) firt_call_fail(call, "a packed table has too many parts");
  firt_page_list *lists = lua_newuserdatauv(L, (size_t)*count * sizeof *lists, 0);
  for (int64_t i = 0; i < *count; i++) {
    lua_rawgeti(L, parts, i + 1);
    const packed_list *part = arg_list(call, -1);
    lists[i] = (firt_page_list){part->home->entries, part->count};
    lua_pop(L, 1); // the parts, which only fi.pages has and never changes, keep the list
  }
  return lists;
}

int64_t firt_unpacked_length(lua_State *L, int index) {
  if (luaL_callmeta(L, index, "__unpack")) lua_pop(L, 1);
  return (int64_t)lua_rawlen(L, index);
}
